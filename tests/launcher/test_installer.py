"""llmb-install, and the ways of installing llmb-run itself."""

import os
import pty
import select
import shutil
import subprocess
import sys
import termios

import pytest
import yaml

from support import ROOT, eventually
from support.install import BIN


def express(site, line, code=0):
    return site.run(f"express --dir new {line}", program="llmb-install", code=code)


def test_express_writes_a_private_config_that_works(install):
    site = install()
    express(site, "--scheduler local --gpu-type cpu")
    path = site.dir / "new/cluster_config.yaml"
    assert path.stat().st_mode & 0o777 == 0o600
    site.dir = path.parent
    assert (
        site.call("submit -w finetune_qwen_tiny -d fp32 --scale 2 --dry-run").err.count("WARNING")
        == 0
    )


@pytest.mark.parametrize("listed", ["[pretrain_gpt3]  # mine", "\n    - pretrain_gpt3  # mine"])
def test_a_second_run_adds_workloads_and_keeps_edits(install, listed):
    site = install()
    head = "# my note\nschema_version: 2\nllmb_install: .\nscheduler: local\ngpu_type: cpu\n"
    path = site.write("new/cluster_config.yaml", f"{head}workloads:\n  installed: {listed}\n")
    express(site, "")
    assert path.read_text().startswith(head) and "# mine" in path.read_text()
    installed = yaml.safe_load(path.read_text())["workloads"]["installed"]
    assert installed[0] == "pretrain_gpt3" and len(installed) == len(set(installed)) == 7


@pytest.mark.slurm
def test_the_questions_in_a_terminal_propose_what_slurm_has(install, cluster):
    site, (ours, theirs) = install(cluster=cluster), pty.openpty()
    process = subprocess.Popen(
        [BIN / "llmb-install"],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=site.env,
        start_new_session=True,
    )
    dialogue = [
        ("Install directory", str(site.dir / "new")),
        ("[slurm]", ""),
        ("[gpu]", ""),
        ("GPU type", "h10"),
        ("Did you mean 'h100'", "a100"),
        ("GPUs per node [2]", ""),
        ("Account (bench, other", "other"),
        ("Hugging Face token", "hf_made_up"),
        ("Workloads to add", "1 pretrain_gpt3"),
        ("now?", "n"),
        ("Next:", ""),
    ]
    shown = ""
    for question, answer in dialogue:
        while question not in shown:
            assert select.select([ours], [], [], 30)[0], shown
            shown += os.read(ours, 4096).decode()
        if "token" in question:  # hiding the input discards what was typed before
            eventually(lambda: not termios.tcgetattr(theirs)[3] & termios.ECHO)
        os.write(ours, f"{answer}\n".encode())
    assert process.wait() == 0 and "hf_made_up" not in shown
    config = yaml.safe_load((site.dir / "new/cluster_config.yaml").read_text())
    assert (config["gpu_type"], config["gpus_per_node"], config["slurm"]["account"]) == (
        "a100",
        2,
        "other",
    )
    assert config["workloads"]["installed"] == ["finetune_chess", "pretrain_gpt3"]
    assert config["environment"] == {"HF_TOKEN": "hf_made_up"}


@pytest.fixture
def checkout(tmp_path):
    """The working tree as a repository of its own."""
    names = subprocess.run(
        ["git", "ls-files", "--cached", "--others", "--exclude-standard"],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )
    folder = tmp_path / "checkout"
    for name in names.stdout.splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for words in (
        "init -q",
        "add -A",
        "-c user.name=test -c user.email=test@example.org commit -qm copy",
    ):
        subprocess.run(["git", *words.split()], cwd=folder, check=True)
    return folder


@pytest.mark.slow
@pytest.mark.train
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_a_job(install, uv, checkout, tmp_path, source):
    requirement = f"git+{checkout.as_uri()}"
    if source == "wheel":
        uv("build", "--wheel", "--out-dir", tmp_path, checkout)
        [requirement] = tmp_path.glob("*.whl")
    uv("venv", "--python", sys.executable, tmp_path / "env")
    uv("pip", "install", "--python", tmp_path / "env", requirement)
    shutil.rmtree(checkout)
    program, line = (
        tmp_path / "env/bin/llmb-run",
        "submit -w finetune_granite_tiny -d fp32 --scale 1 --wait",
    )
    assert (
        "install llmb-run's `train` extra" in install("bare").run(line, program=program, code=1).err
    )
    site = install(workloads={"config": {"finetune_granite": {"venv_path": sys.prefix}}})
    assert "tokens/s" in site.run(line, program=program).out


@pytest.mark.slow
@pytest.mark.train
def test_the_demo(checkout, tmp_path):
    from huggingface_hub.constants import HF_HOME
    from uv import find_uv_bin

    env = {
        **os.environ,
        "XDG_BIN_HOME": str(tmp_path / "bin"),
        "UV": find_uv_bin(),
        "HF_HOME": HF_HOME,
    }
    env |= {"TMPDIR": str(tmp_path), "UV_PYTHON": sys.executable}
    done = subprocess.run(
        [checkout / "install.sh", "--demo"], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert (
        "tokens/s" in done.stdout
        and "World size:         2" in done.stdout
        and "step " in done.stderr
    )
    assert (tmp_path / "bin/llmb-run").exists()
    shutil.rmtree(checkout)
