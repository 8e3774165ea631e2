"""`accept` with real jobs, on one machine and on Slurm. test_guides.py has the fault lab."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys

import pytest

from llmb_run import api
from support import WORKLOADS, eventually
from support.install import (
    ANY_SPEED,
    BIN,
    SHORT_NODES,
    SHORT_STAGES,
    SHORT_STORAGE,
    any_speed_but,
    events,
    pid_on,
    sets,
)
from support.kubernetes import free_port
from support.recipes import own_workload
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
    training = f"{sets(max_steps=6, slow_tolerance=0.99, cold_import=0)} {SHORT_STORAGE}"
    verdict = site.json(f"accept --duration 2s {SHORT_NODES} {training}", code=3)
    assert verdict["verdict"] == "inconclusive"
    assert "node_all_reduce has no peers" in verdict["reasons"][socket.gethostname()]
    assert [(item["check"], item["count"]) for item in verdict["checks"]] == [
        ("matmul", 2),
        ("memory_bandwidth", 2),
        ("node_all_reduce", 1),
        ("storage_write", 1),
        ("storage_read", 1),
        ("storage_write_alone", 1),
        ("storage_read_alone", 1),
        ("storage_create_files", 1),
        ("storage_read_files", 1),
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
        acceptance = api.open_install(site.dir).accept(resume=True, peers_only=True)
        assert (acceptance.verdict, bool(acceptance)) == (outcome, outcome == "pass")
    assert len(site.json("jobs")) == 4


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
@pytest.mark.long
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
            *["accept_reach"] * 2,
            "accept_fabric",
            "accept_collectives",
        ]

        cluster.ask("scancel", busy)
        cluster.ask("scontrol", "update", "NodeName=n4", "State=RESUME")
        eventually(lambda: cluster.ask("sinfo", "-h", "-p", "gpu", "-o", "%D %t") == "5 idle")
        verdict = site.json("accept --retest")
        assert list(verdict["narrowed"]) == ["set", "tolerance", "peers_only"]
        assert set(verdict["nodes"].values()) == {"pass"}
        assert [item["untested"] for item in verdict["history"]] == ["n[4-5]"]
        assert "Nothing is left to retest" in site.run("accept --retest").err
        assert "nothing can be resumed" in site.run("submit --resume", code=1).err


SITE_CHECK = """
import os, pathlib
from llmb_run.checks import Check, main

class Mount(Check):
    def run(self):
        self.session.measure("mounts", 3, "mounts", better="higher")
        if pathlib.Path(os.environ["LOST"], self.session.node).exists():
            self.session.flag("mount", "/data is not mounted.", kind="setting")

main(Mount)
"""


@pytest.mark.slurm
@pytest.mark.long
def test_a_smoke_test_in_an_allocation_with_a_sites_own_check(install, tmp_path):
    settings = own_workload(tmp_path / "repo", "check_mount", SITE_CHECK, process_group=False)
    metadata = tmp_path / "repo/check_mount/metadata.yaml"
    metadata.write_text(metadata.read_text().replace("h100", "cpu"))
    settings |= {
        "environment": {"LOST": str(tmp_path)},
        "acceptance": ANY_SPEED | {"checks": ["check_mount"]},
    }
    (tmp_path / "n3").touch()
    with Cluster(nodes=4) as cluster:
        site = install(cluster=cluster, **settings)
        accept = [
            BIN / "llmb-run",
            "accept",
            "--level=smoke",
            "--peers-only",
            "--json",
            f"--path={tmp_path}",
            *shlex.split(f"--set matmul_seconds=0.3 --set cold_import=0 {SHORT_STORAGE}"),
        ]
        done = subprocess.run(
            ["salloc", "--exclusive", "--nodelist=n[2-4]", *accept],
            cwd=site.dir,
            env=site.env,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 3, done.stderr
    verdict = json.loads(done.stdout)
    assert (verdict["nodes"], verdict["good_nodes"]) == (
        {"n2": "pass", "n3": "fail", "n4": "pass"},
        "n[2,4]",
    )
    assert "is shared" in verdict["storage"][0] and "on 3 at once" in verdict["storage"][0]
    [finding] = verdict["findings"]
    assert (finding["check"], finding["kind"], finding["stage"]) == (
        "mount",
        "setting",
        "check_mount",
    )


@pytest.mark.slurm
@pytest.mark.alone
@pytest.mark.timeout(600)
def test_broken_and_unsteady_paths_in_the_fault_lab(install):
    tolerance = any_speed_but("pair_bandwidth")
    with Cluster(nodes=8, switches=2) as lab:
        site = install(cluster=lab, acceptance={"tolerance": tolerance})
        for fault in (
            "n1 flap 20 1 3",
            "n2 cut n5",
            "n3 mtu 9000",
            "n6 frames 1400",
            "n7 loss 20",
            "n8 bounce 0.3 2",
        ):
            lab.control("break", *fault.split())
        short = sets(
            matmul_seconds=3, copy_seconds=0.1, soak_seconds=4.5, pair_seconds=0.5, probe_s=5
        )
        verdict = site.json(f"accept --level smoke --peers-only {short}", code=3)
    assert sorted((item["nodes"], item["kind"], item["check"]) for item in verdict["findings"]) == [
        (["n1"], "unsteady", "pair_bandwidth"),
        (["n2", "n5"], "unreachable", "reachability"),
        (["n3"], "mismatch", "mtu"),
        (["n6"], "unreachable", "reachability"),
        (["n7"], "unsteady", "packet_loss"),
        (["n8"], "unsteady", "carrier"),
    ]
    loss = next(item for item in verdict["findings"] if item["check"] == "packet_loss")
    assert loss["measured"] == pytest.approx(2, rel=0.5)


# Corrupts a marker of the first message that is timed.
WRONG_MARKER = """
import torch.distributed as dist

def recv(tensor, *arguments, count=[0], right=dist.recv):
    right(tensor, *arguments)
    count[0] += 1
    if count[0] == 2:
        tensor[0] = 1

dist.recv = recv
"""


def test_two_rails_and_a_corrupt_marker(tmp_path):
    """Two nodes of two ranks each. The last rank gets one wrong number."""
    (tmp_path / "wrong").mkdir()
    (tmp_path / "wrong/sitecustomize.py").write_text(WRONG_MARKER)
    command = [sys.executable, WORKLOADS / "accept/fabric/train.py", f"--output_dir={tmp_path}"]
    command += ["--pair_seconds=0.05", "--soak_seconds=0.6", "--rails=2", "--pair_tolerance=1"]
    world = {"WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = []
    for rank in range(4):
        own = {"RANK": str(rank), "LLMB_NODE_NAME": f"n{rank // 2}"}
        if rank == 3:
            own["PYTHONPATH"] = str(tmp_path / "wrong")
        ranks.append(subprocess.Popen(command, env=os.environ | world | own))
    assert [rank.wait() for rank in ranks] == [0] * 4
    [finding] = (event["finding"] for event in events(tmp_path, "finding"))
    assert (finding["kind"], finding["nodes"]) == ("wrong_answer", ["n1"])
    soak = events(tmp_path, "pair_transfer")[0]["pair_transfer"]
    assert (
        soak["seconds"] == 0.6 and len(soak["rates"]) == len(soak["worst"]) == 2 and soak["course"]
    )
    names = [event["measurement"]["name"] for event in events(tmp_path, "measurement")]
    assert (names.count("pair_latency"), names.count("cross_rail_bandwidth")) == (1, 2)
