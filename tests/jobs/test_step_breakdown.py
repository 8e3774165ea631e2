"""A step's breakdown against links of a known rate, in the fault lab."""

import pytest

from support.install import sets
from support.lab import LINK_BYTES_PER_S, TrainingLab

pytestmark = [pytest.mark.train, pytest.mark.slow, pytest.mark.slurm, pytest.mark.alone]

# One pass a step, after which the ranks exchange all their gradients.
WORK = sets(
    strategy="ddp", global_batch_size=8, batch_size=4, seq_len=128, max_steps=8, slow_tolerance=0.99
)


def test_slow_links_add_to_communication_and_leave_compute_alone(install):
    line = f"-w pretrain_llama3.1_tiny -d fp32 --scale 2 {WORK} --wait"
    with TrainingLab() as lab:
        site = install(cluster=lab)
        healthy = site.submit(line)["result"]
        lab.set_links(20)
        slowed = site.submit(line)["result"]
    before, after = healthy["step_breakdown_s"], slowed["step_breakdown_s"]
    # Each of two ranks sends its gradients' size in an all-reduce.
    transfer_s = 4 * slowed["parameter_count"]["total"] / (0.2 * LINK_BYTES_PER_S)
    assert after["communication"] == pytest.approx(transfer_s, rel=0.3)
    assert after["communication"] > 2.5 * before["communication"]
    added_s = after["communication"] - before["communication"]
    assert after["compute"] == pytest.approx(before["compute"], abs=0.2 * added_s)
    assert slowed["bound_by"] == "communication"
    assert sum(after.values()) == pytest.approx(slowed["step_time_s"]["mean"])
