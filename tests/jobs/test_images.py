"""The Dockerfile. No engine runs here, so its steps run in a clean environment instead."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from support import ROOT

DOCKERFILE = ROOT / "docker/Dockerfile"
pytestmark = pytest.mark.slow


@pytest.mark.program("dockerfile-utils")
def test_lint():
    assert (
        subprocess.run(
            ["dockerfile-utils", "lint", DOCKERFILE], capture_output=True, text=True, check=True
        ).stdout
        == ""
    )


@pytest.mark.train
@pytest.mark.long
def test_the_install_steps_leave_the_images_torch_in_place(uv, tmp_path):
    import torch

    uv("venv", "--seed", "--python", sys.executable, tmp_path)
    uv("pip", "install", "--python", tmp_path, f"torch=={torch.__version__.partition('+')[0]}")
    env = {**os.environ, "PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PIP_NO_COMPILE": "0"}
    env |= {"PIP_CONSTRAINT": os.devnull}
    installer = ROOT / "docker/install-libraries.sh"
    steps = re.findall(r"^RUN install-libraries (.*)", DOCKERFILE.read_text(), re.M)
    subprocess.run(
        [installer, *shlex.split(" ".join(steps))], env=env, check=True, capture_output=True
    )
    assert subprocess.run([installer, "torch<2.10"], env=env, capture_output=True).returncode
    path = os.pathsep.join([str(ROOT / "src"), os.environ.get("PYTHONPATH", "")])
    script = (
        "import torch, llmb_run.train.finetune.task, peft, chess, mpi4py; print(torch.__version__)"
    )
    done = subprocess.run(
        ["python3", "-c", script],
        env=env | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == torch.__version__, done.stderr
