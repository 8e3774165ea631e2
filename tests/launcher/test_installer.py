"""llmb-install, and the ways of installing llmb-run itself."""

import json
import os
import pty
import select
import shutil
import subprocess
import sys
import sysconfig
import termios
from pathlib import Path
from unittest import mock

import pytest
import yaml

from llmb_run.contract.errors import UserError
from llmb_run.schedulers.installer import InstallOptions
from llmb_run.site.install import installer as workflow
from llmb_run.site.install.prepare import requirements_of
from support import ROOT, eventually
from support.install import ANY_SPEED, BIN, SHORT_NODES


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
    assert installed[0] == "pretrain_gpt3" and len(installed) == len(set(installed)) == 11


@pytest.fixture
def sinfo(tmp_path, monkeypatch):
    """Returns a function that makes an sinfo with these lines the only program on the PATH."""

    def make(*lines):
        program = tmp_path / "bin/sinfo"
        program.parent.mkdir()
        program.write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(program.parent))

    return make


class ScriptedPrompt:
    """Gives these answers, takes the default elsewhere, and notes each question's default."""

    def __init__(self, answers):
        self.answers = answers
        self.defaults = {}

    def count(self, question, default):
        self.defaults[question] = default
        return self.answers.get(question, default)

    def choose(self, question, choices, default):
        return self.count(question, default)

    def optional_text(self, question, hidden=False):
        return self.answers.get(question.split()[0])


def test_the_gpu_partition_is_proposed_beside_a_cpu_partition(sinfo, tmp_path):
    sinfo("batch*|up|c1|(null)|(null)", "big|up|n1|gpu:nvidia_a100-sxm4-40gb:4|(null)")
    config = workflow.set_up(tmp_path / "new", InstallOptions(), pytest.fail).config
    assert (config.gpu_type, config.gpus_per_node, config.device_memory_gb) == ("a100", 4, 42)
    assert config.slurm == {
        "gpu_partition": "big",
        "cpu_partition": "batch",
        "gpu_request": "gpus-per-node",
    }


def test_unrecognised_gpus_are_not_proposed_as_another_type(sinfo, tmp_path):
    sinfo("amd*|up|n1|gpu:mi210:4|(null)")
    with pytest.raises(UserError, match="The GPU type cannot be detected"):
        workflow.set_up(tmp_path / "new", InstallOptions(), pytest.fail)
    prompt = ScriptedPrompt(
        {"GPU type": "other", "Name of the GPU type": "MI210", "Memory of one GPU, in GB": 64}
    )
    config = workflow.set_up_by_asking(tmp_path / "new", prompt, pytest.fail).config
    assert prompt.defaults["GPU type"] is None
    assert (config.gpu_type, config.gpus_per_node, config.device_memory_gb) == ("mi210", 4, 64)


def test_kubeflow_asks_for_its_image_and_fetches_nothing_here(sinfo, tmp_path):
    sinfo()
    prompt = ScriptedPrompt({"Scheduler": "kubeflow", "GPU type": "gb200", "Image": "a.org/b:1"})
    cluster = workflow.set_up_by_asking(tmp_path / "new", prompt, pytest.fail)
    assert prompt.defaults["Scheduler"] == "local"
    assert (cluster.config.kubeflow.image, cluster.config.gpus_per_node) == ("a.org/b:1", 4)
    progress = workflow.InstallProgress(on_fetch=pytest.fail)
    with workflow.installing(cluster, None, pytest.fail) as installer:
        outcome = installer.add_workloads(["finetune_qwen"], True, progress)
    assert (outcome.installed, outcome.fetched) == (("finetune_qwen",), ())


def test_a_failed_fetch_is_reported_and_the_rest_continues(install, tmp_path, capsys):
    # Their Python lacks no module, and fails whatever script it is given.
    venvs = {
        key: {"venv_path": str(tmp_path / "venv")} for key in ("finetune_qwen", "pretrain_gpt3")
    }
    site = install(gpu_type="h100", workloads={"installed": [], "config": venvs})
    site.write(tmp_path / "venv/bin/python3", '#!/bin/sh\ntest "$1" = -c\n').chmod(0o755)
    cluster = workflow.set_up(site.dir, InstallOptions(), pytest.fail)
    events = []
    progress = workflow.InstallProgress(events.append, events.append)
    with workflow.installing(cluster, None, pytest.fail) as installer:
        outcome = installer.add_workloads(
            ["finetune_qwen_1.5b", "pretrain_gpt3_5b"], True, progress
        )
    [failure] = outcome.failures
    assert events == ["finetune_qwen_1.5b", failure, "pretrain_gpt3_5b"]
    assert outcome.fetched == ("pretrain_gpt3_5b",) and "is not ready" in failure.message
    assert capsys.readouterr() == ("", "")
    stderr = site.run("express -w finetune_qwen_1.5b", program="llmb-install", code=1).err
    assert "finetune_qwen_1.5b is not ready" in stderr


def test_only_an_extras_requirements_for_this_platform_are_installed():
    declared = [
        "typer>=0.29",
        "tomli; python_version >= '3'",
        "chess>=1.11; extra == 'chess'",
        'engine[pytorch]>=2.9; (python_version >= "3") and extra == "fp8"',
        "elsewhere; sys_platform == 'none' and extra == 'fp8'",
        "mpi4py>=4.1; extra == 'mpi'",
    ]
    with mock.patch("importlib.metadata.requires", return_value=declared):
        assert requirements_of(["fp8", "mpi"]) == ["engine[pytorch]>=2.9", "mpi4py>=4.1"]


@pytest.mark.slurm
def test_the_questions_in_a_terminal_propose_what_slurm_has(install, cluster):
    site = install(cluster=cluster)
    ours, theirs = pty.openpty()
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
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_installed_outside_the_checkout_it_accepts_a_machine(
    install, uv, checkout, tmp_path, source
):
    requirement = f"git+{checkout.as_uri()}"
    if source == "wheel":
        uv("build", "--wheel", "--out-dir", tmp_path, checkout)
        [requirement] = tmp_path.glob("*.whl")
    env = tmp_path / "env"
    uv("venv", "--python", sys.executable, env)
    uv("pip", "install", "--no-compile-bytecode", "--python", env, requirement)
    [libraries] = env.glob("lib/*/site-packages")
    assert files_in(libraries / "llmb_run/workloads") == files_in(checkout / "workloads")
    examples = files_in(checkout / "examples")
    shutil.rmtree(checkout)

    site = install()
    site.config.unlink()
    site.env = {**site.env, "PYTHONPATH": "", "PATH": os.defpath, "UV": ""}
    site.program = env / "bin/llmb-run"
    installer = env / "bin/llmb-install"
    out = site.run("express . --scheduler local --gpu-type cpu", program=installer).out
    assert out.index("--workloads microbenchmark_nodes") < out.index("llmb-run doctor")
    offline = {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    assert "`accept` cannot run yet" in site.run("doctor", env=offline).out
    # Its verdict depends on this machine.
    health = site.run("health --json", code=None)
    assert (json.loads(health.out)["verdict"], health.code) in {("pass", 0), ("fail", 3)}
    site.run("examples copied")
    assert files_in(site.dir / "copied") == examples
    assert os.access(site.dir / "copied/monitoring/nightly.sh", os.X_OK)
    with site.config.open("a") as config:
        yaml.safe_dump({"acceptance": ANY_SPEED}, config)
    line = f"accept --level quick --peers-only {SHORT_NODES}"
    assert "`llmb-install express --workloads microbenchmark_nodes`" in site.run(line, code=1).err

    # That fix downloads 6 GB. Run its code with a borrowed torch and one small library missing.
    lent = tmp_path / "lent"
    lent.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(("llmb_run", "chess")):
            (lent / path.name).symlink_to(path)
    (libraries / "lent.pth").write_text(str(lent))
    site.run("express --workloads finetune_chess_tiny", program=installer)
    assert (libraries / "chess").is_dir()
    assert site.json(line)["verdict"] == "pass"


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder) for path in files}


@pytest.mark.slow
@pytest.mark.train
@pytest.mark.long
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
    # Compiling every library's bytecode takes longer than the demo does.
    project = checkout / "pyproject.toml"
    project.write_text(project.read_text().replace("compile-bytecode = true", ""))
    script = checkout / "install.sh"
    script.write_text(script.read_text().replace("max_steps=8", "max_steps=3"))
    done = subprocess.run([script, "--demo"], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert (
        "tokens/s" in done.stdout
        and "World size:         2" in done.stdout
        and "step " in done.stderr
    )
    assert (tmp_path / "bin/llmb-run").exists()
    shutil.rmtree(checkout)
