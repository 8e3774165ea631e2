"""`accept` with real jobs, on one machine and on Slurm. test_guides.py has the fault lab."""

import os
import signal
import socket

import pytest

from llmb_run import api
from support import eventually
from support.guides import follow
from support.install import ANY_SPEED, SHORT_NODES, SHORT_STAGES, pid_on, sets
from support.slowing import held
from support.slurm import Cluster

pytestmark = [pytest.mark.train, pytest.mark.slow]

# Makes one device's matmuls wrong: all of them a little, or one in the middle of a batch.
WRONG_MATMULS = """
import multiprocessing, os, torch

def mm(*arguments, count=[0], right=torch.mm, **options):
    product = right(*arguments, **options)
    count[0] += 1
    is_faulty = multiprocessing.current_process().name.endswith("-2")
    if is_faulty and (os.environ["FAULT"] == "always" or count[0] == 7):
        product[1, 1] += 0.001
    return product

torch.mm = mm
"""


def test_one_machine_through_every_stage(install):
    site = install(gpus_per_node=2, acceptance=ANY_SPEED)
    training = sets(max_steps=6, slow_tolerance=0.99)
    verdict = site.json(f"accept --duration 2s {SHORT_NODES} {training}", code=3)
    assert (verdict["verdict"], verdict["nodes"]) == (
        "inconclusive",
        {socket.gethostname(): "pass"},
    )
    assert [(item["check"], item["count"]) for item in verdict["checks"]] == [
        ("matmul", 2),
        ("memory_bandwidth", 2),
        ("node_all_reduce", 1),
        ("storage_write", 1),
        ("storage_read", 1),
        ("training", 1),
        ("burn_in", 2),
    ]
    assert site.json("accept --resume --peers-only")["verdict"] == "pass"
    config = site.config.read_text()
    # The figure holds for the burn-in too, and on a busy machine either may be much the slower.
    rates = [item["lowest"] for item in verdict["checks"] if item["check"] in ("matmul", "burn_in")]
    for expected, outcome in ((min(rates), "pass"), (2 * min(rates), "fail")):
        site.config.write_text(
            config.replace("acceptance:", f"acceptance:\n  expect: {{matmul: {expected}}}")
        )
        acceptance = api.open_install(site.dir).accept(resume=True)
        assert (acceptance.verdict, bool(acceptance)) == (outcome, outcome == "pass")
    assert len(site.json("jobs")) == 3


@pytest.mark.parametrize(
    ("fault", "check"), [("always", "matmul_answer"), ("once", "wrong_answer")]
)
def test_a_planted_wrong_answer_is_caught(install, tmp_path, fault, check):
    (tmp_path / "sitecustomize.py").write_text(WRONG_MATMULS)
    variables = {"PYTHONPATH": str(tmp_path), "FAULT": fault}
    site = install(gpus_per_node=3, acceptance=ANY_SPEED, environment=variables)
    [finding] = site.json(f"accept --level quick --peers-only {SHORT_NODES}", code=3)["findings"]
    assert (finding["part"], finding["check"]) == ("device", check)
    assert "cpu:1" in finding["message"]


@pytest.mark.slurm
def test_over_days_on_slurm(install):
    """Interrupted, cancelled, with a node drained, one busy and one dead, and then repaired."""
    with Cluster(nodes=5) as cluster:
        site = install("llmb", cluster=cluster, acceptance=ANY_SPEED)
        cluster.ask("scontrol", "update", "NodeName=n4", "State=DRAIN", "Reason=bad fan")
        busy = cluster.ask(
            "sbatch", "--parsable", "-w", "n5", "-o", "/dev/null", "--wrap=sleep 900"
        )
        eventually(lambda: cluster.ask("squeue", "-h", "-o", "%T") == "RUNNING")
        assert "n4 drained: bad fan" in site.run("doctor -w microbenchmark_nodes").out
        plan = site.json("accept --dry-run")
        assert plan["untested"] == {"n4": "drained: bad fan", "n5": "busy"}

        line = f"accept --level quick --peers-only {SHORT_STAGES}"
        first = site.start(line)
        with held(pid_on(site, "n3")):
            os.kill(pid_on(site, "n2"), signal.SIGKILL)
            first.send_signal(signal.SIGINT)
            assert "--resume" in site.wait(first, code=130).err
            assert "--resume" in site.run("accept --retest", code=1).err
            assert "--level differs" in site.run("accept --resume --level standard", code=1).err
            cluster.ask("scancel", "--signal=KILL", "--nodelist=n3")
            eventually(lambda: not cluster.ask("squeue", "-h", "--nodelist=n3"))
        verdict = site.json("accept --resume", code=3)
        assert list(verdict["nodes"].values()) == ["pass", "fail", "pass", "untested", "untested"]
        assert [(item["part"], item["nodes"]) for item in verdict["findings"]] == [("host", ["n2"])]
        # Only the cancelled job was sent again.
        assert [job["workload"] for job in site.json("jobs")] == [
            *["accept_node"] * 4,
            "accept_fabric",
            "accept_collectives",
        ]

        cluster.ask("scancel", busy)
        cluster.ask("scontrol", "update", "NodeName=n4", "State=RESUME")
        eventually(lambda: cluster.ask("sinfo", "-h", "-p", "gpu", "-o", "%D %t") == "5 idle")
        follow("accept.md", site, start="Repair and retest")
        verdict = site.json("accept --resume")
        assert set(verdict["nodes"].values()) == {"pass"}
        assert [item["untested"] for item in verdict["history"]] == ["n[4-5]"]
        assert "Nothing is left to retest" in site.run("accept --retest").err
        assert "nothing can be resumed" in site.run("submit --resume", code=1).err
