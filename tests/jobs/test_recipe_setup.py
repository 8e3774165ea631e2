"""From `llmb-install` to a judged result of an outside recipe, on a real Slurm."""

import os
import platform
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from support import eventually
from support.install import BIN
from support.recipe_setup import CUPTI, HUB_FILES, IMAGE, KEY, NSYS, hub_of, whole_recipe

pytestmark = [pytest.mark.slurm, pytest.mark.program("makeself"), pytest.mark.program("mksquashfs")]

SUBMIT = f"submit -w {KEY} -s 1b --scale 2"
TASKS = ["generate for h100 7", "srun cpu 0", "nemo2 gpu 2", "convert gpu converting"]


@pytest.fixture
def site(install, cluster, tmp_path):
    """A bare cluster: the install's folder has no config yet."""
    site = install(cluster=cluster)
    site.config.unlink()
    with hub_of(HUB_FILES) as address:
        site.env |= whole_recipe(tmp_path) | {"HF_ENDPOINT": address}
        site.env["PATH"] = f"{tmp_path / 'bin'}:{site.env['PATH']}"
        yield site


def express(tmp_path):
    return f"express . --gpu-type h100 --gpus-per-node 2 --repo {tmp_path / 'recipes'} -w {KEY}"


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def installed(site):
    return yaml.safe_load(site.config.read_text())["workloads"]["installed"]


def queue(site):
    return subprocess.check_output(["squeue", "--noheader"], env=site.env, text=True)


def stop_when(site, line, condition, signal_number):
    """Runs the installer as a terminal does, in a process group that gets the signal as a whole."""
    process = subprocess.Popen(
        [BIN / "llmb-install", *line.split()],
        cwd=site.dir,
        env=site.env,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    eventually(lambda: condition() or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()
    assert "Another llmb-install" in site.run(line, program="llmb-install", code=1).err
    os.killpg(process.pid, signal_number)
    return process.communicate()[1]


def test_through_failures_and_interruptions_to_a_verdict(site, tmp_path):
    line = express(tmp_path)
    journal = tmp_path / "journal"
    pulls = tmp_path / "registry/pulls"

    def run_installer(more="", **options):
        return site.run(f"{line} {more}", program="llmb-install", **options).err

    assert "birds/heron is a gated model" in run_installer(env={"HF_TOKEN": "hf_bad"}, code=1)
    assert installed(site) == []
    assert "is not installed" in site.call(SUBMIT, code=1).err

    (tmp_path / "registry/slow").touch()
    stop_when(site, line, lambda: list(site.dir.glob("images/.*/*.sqsh")), signal.SIGKILL)
    (tmp_path / "registry/slow").unlink()
    assert not (site.dir / "images" / IMAGE).exists()

    journal.with_suffix(".fail").touch()
    err = run_installer("--import-in-job", code=1)
    assert "is FAILED" in err and "no room, with HF_TOKEN=***" in err and installed(site) == []
    assert [path.name for path in (site.dir / "images").iterdir()] == [IMAGE]
    pull = f"{platform.machine()} docker://registry.test#birds/heron:1.0"
    assert lines(pulls) == [f"{pull} here", f"{pull} cpu"]
    journal.with_suffix(".fail").rename(journal.with_suffix(".hold"))

    assert "Interrupted" in stop_when(site, line, lambda: len(lines(journal)) == 5, signal.SIGINT)
    assert installed(site) == [] and queue(site) == ""
    journal.with_suffix(".hold").unlink()
    assert run_installer().count("already done") == 13
    assert lines(journal) == [*TASKS, TASKS[-1], TASKS[-1]] and installed(site) == [KEY]

    workload = site.dir / "workloads" / KEY
    assert (workload / "Bridge/core/core.txt").exists()
    assert not (workload / "weights/original").exists()
    assert [path.name for path in site.dir.glob("datasets/songs/[!.]*")] == ["train.txt"]
    assert not list(site.dir.glob(".cache/huggingface/hub/*/snapshots/*/*.safetensors"))
    assert not (tmp_path / "recipes/birds/heron/launch.sh").exists()
    assert (
        b"hf_good_token"
        not in site.config.read_bytes() + (site.dir / f".llmb/setup/{KEY}.json").read_bytes()
    )

    assert site.json(f"{SUBMIT} --wait")[0]["result"]["samples_per_s"] == 64
    site.call("report --output base.json")
    site.run(f"{SUBMIT} --wait", env={"STEP_MS": "2500"})
    assert site.json("compare --baseline base.json", code=3)[0]["verdict"] == "fail"

    site.run(f"{SUBMIT} -p --env A=1 --mbridge-arg=--mbs=2 --wait")
    arguments = max(workload.glob("experiments/*/arguments"), key=os.path.getmtime).read_text()
    toolkit = "/usr/local/cuda-13.0"
    assert arguments.split() == [
        f"{site.dir}/tools/nsys/{NSYS}:{toolkit}/NsightSystems-cli-2025.3.1,"
        f"{site.dir}/tools/cuda_cupti_lib/{CUPTI}/lib/libcupti.so.2025.3.1:"
        f"{toolkit}/targets/x86_64-linux/lib/libcupti.so.13",
        *("-E", "A=1", "--mbs=2"),
    ]

    # A truncated copy of the image is imported again, and the tasks that used it run again.
    image = Path(site.dir, "images", IMAGE)
    image.unlink()
    assert f"The image {image} is missing" in site.call(SUBMIT, code=1).err
    image.write_bytes(b"hsqs" + b"\1" * 100)
    assert run_installer().count("already done") == 9
    assert len(lines(pulls)) == 3 and lines(journal)[6:] == TASKS
