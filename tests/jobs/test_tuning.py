"""`tune` with real training over slow links, in the fault lab."""

import signal

import pytest

from support import eventually
from support.install import sets
from support.lab import LINK_BYTES_PER_S, TrainingLab

pytestmark = [pytest.mark.train, pytest.mark.slow, pytest.mark.slurm, pytest.mark.alone]

WORK = sets(global_batch_size=8, batch_size=2, timing_warmup_steps=1, slow_tolerance=0.99)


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
    assert "It saves most in communication" in tuning["reason"]
    winner, other = (each["step_breakdown_s"] for each in tuning["candidates"])
    # Each of two ranks sends half of the weights, and then half of the gradients.
    transfer_s = 4 * jobs[0]["result"]["parameter_count"]["total"] / (0.5 * LINK_BYTES_PER_S)
    assert other["communication"] - winner["communication"] > transfer_s
    counts = [each["tokens_per_s"]["n"] for each in tuning["candidates"]]
    assert counts in ([3, 3], [6, 6]) and len(jobs) == sum(counts)
