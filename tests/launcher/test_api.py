"""The Python interface, and the tags and JSON that it shares with the commands."""

import getpass
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from unittest import mock

import pytest

from llmb_run import api
from llmb_run.contract.files import plain
from support import ROOT
from support.install import BIN
from support.recipes import own_workload, recipe, recorded_run

PAGE = (ROOT / "docs/python.md").read_text()
H100 = {"gpu_type": "h100", "slurm": {"gpu_partition": "gpu", "gpu_gres": 8}}
SLEEPER = """
import os, time
from llmb_run.checks import Check, main

class Sleeper(Check):
    def run(self):
        time.sleep(float(os.environ.get("SECONDS_ASLEEP", 0)))
        self.session.measure("answer", 42, "points", "higher")

main(Sleeper)
"""


@pytest.fixture
def sleeper(install, tmp_path):
    site = install(**own_workload(tmp_path / "repo", "check_x", SLEEPER, process_group=False))
    with mock.patch.dict(os.environ, site.env):
        yield site


def test_the_manual_lists_every_public_name():
    assert set(api.__all__) <= {"Install", *re.findall(r"`(\w+)", PAGE)}


def test_importing_it_changes_nothing(tmp_path):
    script = """
import gc, logging, os, signal, sys, threading
def state():
    loggers = [logging.root, logging.getLogger("llmb_run")]
    return (dict(os.environ), gc.get_threshold(), signal.getsignal(signal.SIGINT), list(sys.path),
            [(each.level, list(each.handlers)) for each in loggers], threading.active_count())
before = state()
from llmb_run.api import *
assert state() == before
assert not {"typer", "rich", "torch", "matplotlib"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert not list(tmp_path.iterdir())


def test_a_plan_is_the_dry_runs(install):
    site = install(**H100)
    plan = api.open_install(site.dir).plan(
        "pretrain_llama3.1",
        model_size="8b",
        dtype="BF16",
        scale=[8, 16],
        params={"seed": [1, 2], "compile": False, "time_limit": "2h"},
    )
    expected = site.plan(
        "-w pretrain_llama3.1_8b -d bf16 --scale 8,16 --set seed=[1,2] --set compile=false "
        "--set time_limit=2h"
    )
    unknown = dict.fromkeys(("job_id", "state", "run_dir", "result"))
    assert len(expected) == 4 and [plain(job) | unknown for job in plan.jobs] == expected
    assert not (site.dir / "workloads").exists()


def test_workloads_are_those_of_list(install):
    site = install(**H100)
    opened = api.open_install(site.config)
    listed = json.loads(site.call("list --json").out)
    assert len(listed) == 11 and plain(opened.workloads()) == listed
    [llama] = json.loads(site.call("list -w pretrain_llama3.1_8b --json").out)
    assert plain(opened.workload("pretrain_llama3.1_8b")) == llama
    assert (llama["sizes"][0]["model_size"], llama["sizes"][0]["scales"][0]) == ("8b", 8)
    [seq_len] = [param for param in llama["parameters"] if param["name"] == "seq_len"]
    assert (seq_len["type"], [item["value"] for item in seq_len["defaults"]]) == ("int", [8192])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda site: api.open_install(site.path / "nowhere"), "Cannot read"),
        (lambda site: site.plan("pretrain_lama3.1_8b", scale=8), "Did you mean"),
        (lambda site: site.plan("pretrain_llama3.1_8b", scale=0), "whole numbers from 1"),
        (
            lambda site: site.plan("pretrain_llama3.1_8b", scale=8, repeats=0),
            "repeats: Input should be greater than 0",
        ),
        (lambda site: site.plan(scale=8, params={"seed": []}), "empty list"),
        (lambda site: site.plan(scale=8, env={"A B": 1}), "not a variable name"),
        (lambda site: site.plan(scale=8, slurm={"--qos": "a"}), "no dashes"),
        (lambda site: site.submit(site.plan(scale=8), tag="a,b"), "no comma"),
        (lambda site: site.wait(["9"]), "No job has the id 9"),
        (lambda site: site.jobs(tags="a"), "argument tags"),
        (lambda site: site.jobs(since="yesterday"), "--since takes a time"),
        (lambda site: site.jobs(scale="1,2"), "argument scale"),
        (lambda site: site.plan(scale=8, env={"A": None}), "argument env"),
        (lambda site: site.plan(scale=8, params={"seed": {1, 2}}), "argument params"),
        (lambda site: site.submit(site.plan(scale=8).jobs), "argument plan"),
        (lambda site: site.compare({"configurations": []}), "argument baseline"),
        (lambda site: site.report("report.xlsx"), "in one of .json"),
        (lambda site: site.compare(site.report()), "has no valid run"),
        (lambda site: site.compare(site.path / "none.json"), "Cannot read"),
        (lambda site: site.compare(site.report(), threshold=95), "must be a ratio"),
    ],
)
def test_a_mistake_raises_a_user_error_and_prints_nothing(install, capfd, action, message):
    opened = api.open_install(install(**H100).dir, warn=lambda message: None)
    with pytest.raises(api.UserError, match=message):
        action(opened)
    assert capfd.readouterr() == ("", "")
    assert not (opened.path / "workloads").exists()


def test_an_error_of_the_system_is_ours_too(install):
    site = install()
    with pytest.raises(api.SystemFailure, match="cluster_config"):
        api.open_install(site.dir).report(site.config / "report.json")


def test_a_plan_goes_only_to_the_install_that_made_it(install):
    plan = api.open_install(install(**H100).dir).plan("pretrain_llama3.1_8b", scale=8)
    with pytest.raises(api.UserError, match="another config"):
        api.open_install(install("other").dir).submit(plan)


def test_jobs_that_are_refused_raise_with_the_reason(install, tmp_path):
    opened = api.open_install(install(**H100 | recipe(tmp_path / "repo", "pretrain_x")).dir)
    plan = opened.plan("pretrain_x_1b", scale=1)
    with mock.patch.dict(os.environ, PATH=str(BIN)), pytest.raises(api.SubmitError) as caught:
        opened.submit(plan)
    assert "sbatch is not on the PATH" in str(caught.value) and caught.value.jobs == []


def test_slurm_options_as_python_values(install):
    options = {"exclude": ["n1", "n2"], "nodelist": [], "hold": True, "exclusive": False, "nice": 5}
    plan = api.open_install(install(**H100).dir).plan(
        "pretrain_llama3.1_8b", scale=8, slurm=options
    )
    assert plan._jobs[0].placement.as_options() == {"exclude": "n1,n2", "hold": None, "nice": "5"}


def test_warnings_go_to_the_logger(install, caplog):
    api.open_install(install().dir).plan("pretrain_gpt3_tiny", scale=1, slurm={"exclude": "n1"})
    assert "Slurm flags have no effect" in caplog.text


def test_reports_and_verdicts_are_the_commands(install):
    site = install()
    opened = api.open_install(site.dir)
    recorded_run(site, 60_000, tag="before")
    baseline = opened.report(site.dir / "base.json")
    recorded_run(site, 30_000, tag="after")
    assert baseline.configurations[0].tokens_per_s.mean == pytest.approx(60_000)
    expected = json.loads(site.call("compare --baseline base.json --json", code=3).out)
    for source in (baseline, site.dir / "base.json"):
        comparison = opened.compare(source)
        assert not comparison and not comparison.passed and plain(comparison.verdicts) == expected
    assert opened.compare(baseline, tag="after", threshold=0.4).passed
    assert plain(opened.jobs()) == json.loads(site.call("jobs --json").out)
    assert opened.jobs(since=datetime.now() + timedelta(hours=1)) == []


def test_history_the_export_and_prune_are_the_commands(install):
    site = install()
    opened = api.open_install(site.dir)
    run = recorded_run(site, 60_000, submitted_at=1e9)
    recorded_run(site, 30_000, state="FAILED", tag="broken")
    assert [row.outcome for row in opened.history(site.dir / "all.csv").runs] == ["valid", "failed"]
    assert (site.dir / "all.csv").read_text().split() == site.call(
        "history --format csv"
    ).out.split()
    assert len(opened.history(state="FAILED").runs) == 1
    opened.report(site.dir / "llmb.prom", until="2020-01-01")
    assert "\nllmb_tokens_per_second{" in (site.dir / "llmb.prom").read_text()

    model = site.write(run.dir / "model/weights", "0")
    for path in run.dir.rglob("*"):
        os.utime(path, (1e9, 1e9))
    assert [item.paths for item in opened.prune().items] == [[model.parent]]
    assert opened.prune(kind="traces", delete=True).items == [] and model.exists()
    with pytest.raises(api.UserError, match="is empty"):
        opened.prune(kind=[], delete=True)
    assert opened.prune(delete=True).deleted and not model.exists()


def test_submit_wait_cancel_and_resume_from_any_thread(sleeper, capfd):
    opened = api.open_install(sleeper.dir)
    with ThreadPoolExecutor() as pool:
        submitting = pool.submit(opened.submit, opened.plan("check_x_1b", scale=1), tag="quick")
    [quick] = opened.wait(submitting.result())
    assert quick.failure is None and quick.result.measurements[0].value == 42

    plan = opened.plan("check_x_1b", scale=1, env={"SECONDS_ASLEEP": 100})
    [slow] = opened.submit(plan, tag="slow")
    with pytest.raises(api.WaitTimeout, match=f"have not ended: {slow.job_id}"):
        opened.wait([slow], timeout_s=0.5)
    assert [job.run_id for job in opened.submit(plan, resume=True)] == [slow.run_id]
    opened.cancel([slow])
    [cancelled] = opened.wait([slow.job_id])
    assert cancelled.state == "CANCELLED" and cancelled.ended and cancelled.failure
    [again] = opened.submit(plan, resume=True)
    assert (again.batch, again.tag) == (slow.batch, "slow") and again.run_id != slow.run_id
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_a_run_records_its_batch_user_and_tag(sleeper):
    first, repeat = sleeper.json("submit -w check_x_1b --scale 1 -r 2 --tag Nightly --wait")
    second = sleeper.submit("-w check_x_1b --scale 1 --wait")
    assert first["batch"] == repeat["batch"] != second["batch"]
    assert (first["user"], first["tag"], second["tag"]) == (getpass.getuser(), "Nightly", None)
    for flags, expected in (("--tag nightly", ["1", "2"]), (f"--batch {second['batch']}", ["3"])):
        jobs = json.loads(sleeper.call(f"jobs --json {flags}").out)
        [configuration] = json.loads(sleeper.call(f"report --json {flags}").out)["configurations"]
        assert [job["job_id"] for job in jobs] == configuration["job_ids"] == expected
    assert re.search(r"Tag: +Nightly", sleeper.call("jobs show 1").out)
    assert (
        "one word"
        in sleeper.call("submit -w check_x_1b --scale 1 --tag 'a b' --dry-run", code=1).err
    )
