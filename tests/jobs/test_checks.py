"""Workloads that are not training, each added as one folder, through the installed command."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.install import events
from support.recipes import LATENCY, own_workload

pytestmark = pytest.mark.slow

RANKS = """
from llmb_run.train.entry import main
from llmb_run.train.workload import Workload

class Ranks(Workload):
    def run(self):
        rank = self.world.rank
        self.session.measure("heat", 60 + 30 * rank, "C", "lower", device=f"cpu:{rank}")
        count = sum(self.world.all_gather_scalar(1))
        self.session.measure("ranks", count, "ranks", "higher", node=None)
        if rank == 1:
            self.session.flag("heat", "Too hot.", part="device")
        return 0 if self.session.complete(read_gb_per_s=3) else 1

main(Ranks)
"""

STEPS_WITHOUT_LOSS = """
import time
from llmb_run.train.entry import main
from llmb_run.train.workload import Workload

class Steps(Workload):
    def run(self):
        self.session.start(1, 2, self.spec.dtype)
        for step in (1, 2):
            self.session.record("step", step=step, step_time_s=0.5, tokens=100, timed=True)
        return 0 if self.session.complete() else 1

main(Steps)
"""


@pytest.fixture
def latency(tmp_path):
    return own_workload(tmp_path / "repo", "check_latency", LATENCY, process_group=False)


@pytest.mark.slurm
@pytest.mark.train  # for matplotlib
def test_a_new_check_reaches_the_report_the_page_and_the_gate(install, cluster, latency):
    site = install(cluster=cluster, **latency)
    line = "-w check_latency_1b --scale 3 --nodelist n1,n2,n3 --wait"
    healthy = site.submit(line)
    assert healthy["result"]["valid"] and healthy["result"]["steps"] == 0
    site.run("report --output base.json")

    slowed = site.submit(line, env={"FAULT": "slow", "FAULTY_NODE": "n2"})
    latest = f"--batch {slowed['batch']}"
    assert re.search(r"latency +s +lower .* n2\n", site.run(f"report {latest}").out)
    [verdict] = site.json("compare --baseline base.json --threshold 0.6", code=3)
    assert (verdict["verdict"], verdict["labels"]) == ("fail", {"node": "n2"})
    assert verdict["ratio"] == pytest.approx(0.25, abs=0.1)
    assert sorted(item["verdict"] for item in verdict["metrics"]) == ["fail", "pass", "pass"]
    site.run(f"report {latest} --baseline base.json --threshold 0.6 --output page.html")
    page = (site.dir / "page.html").read_text()
    assert "Fail: 1 of 1" in page and "latency on n2" in page
    assert re.search(r"<h2>latency</h2><svg.*lower is better.*</svg>", page, re.S)

    repaired = site.submit(line)
    [verdict] = site.json("compare --baseline base.json --threshold 0.6")
    assert verdict["job_ids"] == [repaired["job_id"]]


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("fault", "reason", "measured"),
    [
        ("raise", "n2: the check raised OSError", ["n1", "n3"]),
        ("hang", "n2: the check timed out (hang_timeout_s=4)", ["n1", "n2", "n3"]),
    ],
)
def test_a_faulty_node_is_named_and_the_others_finish(
    install, cluster, latency, fault, reason, measured
):
    site = install(cluster=cluster, **latency)
    line = "-w check_latency_1b --scale 3 --nodelist n1,n2,n3 --set hang_timeout_s=4 --wait"
    job = site.submit(line, env={"FAULT": fault, "FAULTY_NODE": "n2"}, code=2)
    assert job["failure"].startswith(reason) and "n1" not in job["failure"]
    assert [item["labels"]["node"] for item in job["result"]["measurements"]] == measured
    [again] = site.json(f"jobs resume {job['job_id']} --wait")
    assert again["result"]["valid"] and len(events(again, "measurement")) == 3


@pytest.mark.parametrize(
    ("fault", "reason"), [("raise", "raised OSError: no disk at ***"), ("exit", "SystemExit")]
)
def test_a_check_that_ends_early_is_invalid_and_shows_no_secret(install, latency, fault, reason):
    site = install(**latency, environment={"MY_TOKEN": "made_up_secret", "FAULT": fault})
    job = site.submit("-w check_latency_1b --scale 2 --wait", code=2)
    assert reason in job["failure"]
    assert not any("made_up" in path.read_text() for path in Path(job["run_dir"]).iterdir())


def test_a_check_needs_no_library(install, latency, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    latency["workloads"]["config"] = {"check_latency": {"venv_path": str(tmp_path / "bare")}}
    site = install(**latency)
    assert "latency:" in site.run("submit -w check_latency_1b --scale 1 --wait").out
    site.call("archive --output runs.tar.zst")
    assert "latency" in site.call("report runs.tar.zst").out
    [verdict] = site.json("compare --baseline runs.tar.zst", code=3)
    assert "no run since the baseline" in verdict["reason"]


def test_a_closed_pipe_stops_a_batch_quietly(install, latency):
    site = install(**latency)
    line = "submit -w check_latency_1b --scale 1 -r 300"
    with site.start(line, env={"PYTHONUNBUFFERED": ""}) as submitting:
        while not submitting.stdout.readline().startswith("Submitted job"):
            pass
        submitting.stdout.close()
        error = submitting.stderr.read()
    assert submitting.returncode == 2 and "Exception" not in error and "--resume" in error


@pytest.mark.train
def test_ranks_report_without_steps(install, tmp_path):
    site = install(**own_workload(tmp_path / "repo", "check_ranks", RANKS))
    result = site.submit("-w check_ranks_1b --scale 2 --wait")["result"]
    [node] = result["nodes"]
    assert [(item["value"], item["labels"]) for item in result["measurements"]] == [
        (60, {"node": node, "device": "cpu:0"}),
        (2, {}),
        (90, {"node": node, "device": "cpu:1"}),
    ]
    assert [(item["part"], item["nodes"]) for item in result["findings"]] == [("device", [node])]
    log = site.call("jobs log 1").out
    assert f"--exclude {node}" in log and "The result has no field read_gb_per_s" in log


@pytest.mark.train
def test_waiting_for_steps_that_have_no_loss(install, tmp_path):
    site = install(**own_workload(tmp_path / "repo", "probe_steps", STEPS_WITHOUT_LOSS))
    answer = site.run("submit -w probe_steps_1b --scale 1 --wait --json")
    assert "step 2/2, 200 tokens/s" in answer.err
    assert json.loads(answer.out)[0]["result"]["tokens_per_s"] == 200
