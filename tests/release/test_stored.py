"""What each release stored opens whole, and says what that release said of it."""

import json
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from support import WORKLOADS
from support.install import ANY_RANK_SPEED, events, losses, sets
from support.prometheus import Metrics
from support.ranks import launcher
from support.recipe_setup import KEY
from support.releases import LINES, RELEASES, restore

BASELINES = pytest.mark.parametrize("baseline", ["base.json", "runs.tar.zst"])
# `tune` writes its sentences anew each time. These are 228ca21's words, and today's.
REWORDED = {
    "with 95% confidence from": "with a 95% confidence interval of",
    "It saves most in": "It saves the most time in",
    " s a step, against ": " s per step, compared with ",
}


@pytest.fixture(params=RELEASES)
def site(request, tmp_path):
    """Its jobs are those of LINES, which its baselines hold, then one that saved step 4, and one
    that was cancelled."""
    site = restore(request.param, "runs", tmp_path)
    yield site
    site.end_local_jobs()


def said_by(site, line, code=0):
    answer = site.call(line, code=code)
    assert "WARNING" not in answer.err
    return json.loads(answer.out)


def stored_job(site, number):
    return site.said["jobs"][number - 1]


def replaced_fields(before):
    """These repeated what is in `measurements` and `findings`; test_upgrade.py converts them."""
    if "run_ids" in before:  # a report's configuration
        return {"slow_ranks", "slow_links", "slow_nodes"}
    return {"node_checks"}


def reworded(said):
    text = json.dumps(said)
    for before, now in REWORDED.items():
        text = text.replace(before, now)
    return json.loads(text)


def assert_holds(now, before, place="the top"):
    """Everything of `before` is still there. Fields may have been added."""
    if isinstance(before, dict):
        for name in before.keys() - {"generated_at", "llmb_run"} - replaced_fields(before):
            assert name in now, f"{name} is gone from {place}"
            assert_holds(now[name], before[name], f"{place}.{name}")
    elif isinstance(before, list):
        for index, (own, old) in enumerate(zip(now, before, strict=True)):
            assert_holds(own, old, f"{place}[{index}]")
    elif isinstance(before, float):
        # A statistic that is worked out again may be rounded otherwise in its last digit.
        assert now == pytest.approx(before, rel=1e-14, abs=0), place
    else:
        assert now == before, place


def test_runs_and_an_archive_open_whole(site):
    baseline = json.loads((site.dir / "base.json").read_text())
    assert len(site.said["jobs"]) == 5 and len(baseline["configurations"]) == 3
    assert_holds(said_by(site, "jobs --json"), site.said["jobs"])
    assert_holds(said_by(site, "report --format json"), site.said["report"])
    assert_holds(said_by(site, "report runs.tar.zst --format json"), baseline)
    for job_id in "1234":
        assert "BENCHMARK RESULTS" in site.call(f"jobs show {job_id}").out
    site.call("jobs refresh 1 2 3 4")
    assert_holds(said_by(site, "jobs --json"), site.said["jobs"])


def test_a_batch_still_knows_its_jobs(site):
    given = json.loads(Path(stored_job(site, 1)["run_dir"], "run.json").read_text())["overrides"]
    line = f"submit -w pretrain_llama3.1_tiny -d fp32 --scale 2 {sets(**given)} --resume"
    assert "1 of 1 jobs are done" in site.call(line).out
    assert len(said_by(site, "jobs --json")) == 5


@BASELINES
def test_a_baseline_judges_the_same_figures_run_again(site, baseline):
    line = f"compare --baseline {baseline} --threshold 0.1 --json"
    assert site.call(line, code=3).out.count("no run since the baseline") == 3
    for number in (1, 2, 3):
        path = Path(stored_job(site, number)["run_dir"], "run.json")
        again = {"id": f"again{number}", "logical_time": time.time()}
        path.write_text(json.dumps(json.loads(path.read_text()) | again))
    verdicts = json.loads(site.call(line, code=None).out)
    judged = [(item["verdict"], item["ratio"]) for item in verdicts if item["ratio"]]
    assert judged == [("pass", pytest.approx(1))] * 3


@pytest.mark.train
@BASELINES
def test_a_baseline_is_planned_again_with_its_parameters(site, baseline):
    planned = {job["workload"]: job for job in site.plan(f"--baseline {baseline}")}
    assert planned.keys() == LINES.keys()
    for before in json.loads((site.dir / "base.json").read_text())["configurations"]:
        assert_holds(planned[before["workload"]]["params"], before["params"])


@pytest.mark.train
@pytest.mark.slow
@pytest.mark.parametrize("number", [2, 4], ids=["adapters", "tensor-parallel"])
def test_todays_trainer_continues_a_checkpoint(site, number, tmp_path):
    before, copy = stored_job(site, number), tmp_path / "run"
    shutil.copytree(before["run_dir"], copy)
    script = WORKLOADS / before["workload"] / "train.py"
    command = [*launcher(2), script, "--spec", copy / "spec.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert [step["step"] for step in events(copy, "step")] == [1, 2, 3, 4, 5, 6, 5, 6]
    assert losses(copy) == pytest.approx(losses(before), abs=1e-5)


@pytest.mark.train
@pytest.mark.slow
def test_todays_run_of_the_same_line_is_the_same_configuration(site):
    key = "finetune_granite"
    job = site.submit(f"-w {key} {LINES[key]} {ANY_RANK_SPEED} --wait")
    assert losses(job) == pytest.approx(losses(stored_job(site, 2)), abs=1e-5)
    [entry] = json.loads(site.call(f"report -w {key} --format json").out)["configurations"]
    assert entry["tokens_per_s"]["n"] == 2
    [verdict] = site.json(f"compare --baseline base.json -w {key}", code=None)
    assert verdict["ratio"] and verdict["job_ids"] == [job["job_id"]]


@pytest.mark.train
@pytest.mark.slow
def test_a_cancelled_job_is_resumed(site):
    [job] = site.json("jobs resume 5 --wait")
    assert job["result"]["valid"] and events(job, "start")[-1]["first_step"] > 2
    assert [step["step"] for step in events(job, "step")] == list(range(1, 41))


@pytest.mark.train
def test_a_tuning_opens_whole(tmp_path):
    site = restore("228ca21", "tuning", tmp_path)
    places = [candidate["place"] for candidate in site.said["tune"]["candidates"]]
    assert places == ["winner", "slower", "skipped"]
    assert_holds(said_by(site, "tune --resume --json"), reworded(site.said["tune"]))
    assert_holds(said_by(site, "jobs --json"), site.said["jobs"])


@pytest.fixture
def accepted(tmp_path):
    return restore("228ca21", "acceptance", tmp_path)


def assert_judged_alike(now, before):
    """Today's rules count every sample and give more speeds a limit, so those figures differ."""
    figures = {"checks", "measurements", "not_judged", "findings", "history", "switches"}
    assert_holds(now, {name: value for name, value in before.items() if name not in figures})
    assert {(item["check"], item["count"]) for item in now["checks"]} >= {
        (item["check"], item["count"]) for item in before["checks"]
    }
    assert len(now["measurements"]) >= len(before["measurements"])
    for name in ("checks", "measurements"):
        assert now[name][0].keys() >= before[name][0].keys()
    assert_holds(now["history"], before["history"])
    # An uplink's efficiency is now against the highest load that it was given.
    switches = [
        {**item, "efficiency": own["efficiency"]}
        for item, own in zip(before["switches"], now["switches"], strict=True)
    ]
    assert_holds(now["switches"], switches)
    unworded = [
        {**item, "message": own["message"], "expected": pytest.approx(item["expected"], rel=1e-6)}
        for item, own in zip(before["findings"], now["findings"], strict=True)
    ]
    assert_holds(now["findings"], unworded)


@pytest.mark.train
def test_an_acceptance_and_its_retest_open_whole(accepted):
    site = accepted
    assert site.said["retest"]["verdict"] == "pass" and len(site.said["retest"]["history"]) == 1
    retest = max((site.dir / "acceptance").iterdir())
    signed = {name: (retest / name).read_bytes() for name in ("verdict.json", "report.html")}
    for revision in (2, 3):
        passed = Metrics(site.call("report --format prometheus").out)
        assert len(passed.by("node", "accept_node_verdict", verdict="pass")) == 6
        verdict = said_by(site, "accept --resume --json")
        assert_judged_alike(verdict, site.said["retest"])
        assert verdict["revision"] == revision
    assert {name: (retest / "revision-01" / name).read_bytes() for name in signed} == signed
    assert_holds(said_by(site, "jobs --json"), site.said["jobs"])


@pytest.mark.train
def test_the_fault_labs_evidence_still_names_the_planted_faults(accepted):
    """n1's processor was held at 60%, n2's link at 70% and the uplink of s2 at 50%."""
    site = accepted
    shutil.rmtree(max((site.dir / "acceptance").iterdir()))
    failed = Metrics(site.call("report --format prometheus").out)
    assert failed.by("node", "accept_node_verdict", verdict="fail").keys() == {"n1", "n2"}
    assert failed.by("switch", "accept_switch_verdict", verdict="fail").keys() == {"s2"}
    verdict = said_by(site, "accept --resume --json", code=3)
    assert [(item["part"], item["nodes"] or item["switch"]) for item in verdict["findings"]] == [
        ("device", ["n1"]),
        ("link", ["n2"]),
        ("switch", "s2"),
    ]
    # The lab's links carry 200 Mbit/s, of which TCP's headers take 4%.
    link = verdict["findings"][1]
    assert (link["measured"], link["expected"]) == pytest.approx((0.7 * 0.024, 0.024), rel=0.05)
    efficiencies = [item["efficiency"] for item in verdict["switches"][:3]]
    assert efficiencies == pytest.approx([1, 0.5, 1], rel=0.02)
    assert_judged_alike(verdict, site.said["first"])


def test_a_recipe_that_was_set_up_stays_so(tmp_path):
    site = restore("228ca21", "recipe", tmp_path)
    assert len(site.plan(f"-w {KEY} -s 1b --scale 2")) == 1
    said = site.run(f"express . --repo=tree -w {KEY}", program="llmb-install").err
    assert "count: already done" in said and (site.dir / "count").read_text() == "\n"
