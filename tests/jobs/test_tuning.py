"""`tune` with real training on a real Slurm, and over slow links in the fault lab."""

import json
import signal

import pytest

from support import eventually
from support.install import sets
from support.lab import LINK_BYTES_PER_S, TrainingLab

pytestmark = [pytest.mark.train, pytest.mark.slow, pytest.mark.slurm]

WORK = sets(global_batch_size=8, batch_size=2, timing_warmup_steps=1, slow_tolerance=0.99)


@pytest.mark.alone
def test_the_setting_that_communicates_least_wins_despite_a_kill(install):
    # With keep_unsharded, FSDP gathers and reduces once a step, and not for each micro-batch.
    line = f"tune -w pretrain_llama3.1_tiny -d fp32 --scale 2 {WORK} --steps 2"
    with TrainingLab() as lab:
        site = install(cluster=lab)
        lab.set_links(50)
        launcher = site.start(line, "--set", "keep_unsharded=[false,true]")
        eventually(lambda: list(site.dir.glob("workloads/*/experiments/*/0002/*.out")), 180, 0.5)
        launcher.send_signal(signal.SIGKILL)
        launcher.communicate()
        tuning = site.json("tune --resume")
        jobs = site.json("jobs")
    assert tuning["verdict"] == "winner", tuning
    assert "--set keep_unsharded=true" in tuning["submit"]
    assert "It saves the most time in communication" in tuning["reason"]
    winner, other = (each["step_breakdown_s"] for each in tuning["candidates"])
    # Each of two ranks sends half of the weights, and then half of the gradients.
    transfer_s = 4 * jobs[0]["result"]["parameter_count"]["total"] / (0.5 * LINK_BYTES_PER_S)
    assert other["communication"] - winner["communication"] > transfer_s
    counts = [each["tokens_per_s"]["n"] for each in tuning["candidates"]]
    assert min(counts) >= 3 and sum(job["state"] == "COMPLETED" for job in jobs) == sum(counts)


def test_a_trial_ends_itself_without_a_launcher_or_a_limit_in_slurm(install, cluster):
    site = install(cluster=cluster, slurm={"gpu_partition": "gpu", "omit": ["time"]})
    line = "tune -w pretrain_llama3.1_tiny -d fp32 --scale 1 --sweep-env MODE=a,b"
    launcher = site.start(f"{line} --steps 1000000 --trial-time 2s")
    eventually(lambda: list(site.dir.glob("workloads/*/experiments/*/0001/exit.json")), 60)
    launcher.kill()
    launcher.communicate()
    eventually(lambda: not cluster.queued(), 60)
    assert [job["state"] for job in json.loads(site.call("jobs --json").out)] == ["TIMEOUT"]
