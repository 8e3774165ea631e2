"""What the released llmb-run stored opens whole, and what it offered still works."""

import json
import pkgutil
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import ROOT, WORKLOADS
from support.install import Install, events, losses, program_of, sets, stopping_at
from support.ranks import launcher

pytestmark = [pytest.mark.train, pytest.mark.slow]

RELEASE = "4e8338a"
NAMES = Path(__file__).with_name("names.txt")
# Each leaves the checkpoint of step 4.
SAVING = sets(max_steps=6, checkpoint_interval=4)
QUICK_NODES = sets(matmul_rounds=2, matmul_seconds=0.05, max_message_mb=1, iterations=1)
LINES = {
    "pretrain_llama3.1": f"-s tiny -d fp32 --scale 2 {SAVING} --set tp=2",
    "finetune_granite": f"-s tiny -d fp32 --scale 2 {SAVING} "
    + sets(adapter="qlora", strategy="fsdp", gradient_checkpointing=True),
    "microbenchmark_nodes": f"--scale 2 {QUICK_NODES}",
}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    packed = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if packed.returncode:
        pytest.skip(f"this copy lacks the history up to commit {RELEASE}")
    subprocess.run(["tar", "-x", "-C", folder], input=packed.stdout, check=True)
    return folder


@pytest.fixture(scope="module")
def stored(checkout, tmp_path_factory):
    """An install that only the release has touched, and what the release said of it."""
    site, old = Install(tmp_path_factory.mktemp("stored")), program_of(checkout, checkout)
    jobs = {key: site.submit(f"-w {key} {line} --wait", program=old) for key, line in LINES.items()}
    line = f"-w pretrain_gpt3_tiny -d fp32 --scale 1 {sets(max_steps=12, checkpoint_interval=99)}"
    cancelled = site.submit(line, program=old)
    with stopping_at(cancelled, 2):
        site.run(f"jobs cancel {cancelled['job_id']}", program=old)
    site.run(f"jobs wait {cancelled['job_id']}", program=old, code=2)
    site.run("report --output base.json", program=old)
    site.run("archive --output runs.tar.zst", program=old)
    snapshot = next(site.dir.glob(".llmb/code/*/llmb_run/train/loop.py"))
    assert snapshot.read_text() == (checkout / "src/llmb_run/train/loop.py").read_text()
    return SimpleNamespace(
        site=site,
        jobs=jobs,
        cancelled=cancelled,
        listed=site.json("jobs", program=old),
        report=json.loads((site.dir / "base.json").read_text()),
    )


def assert_holds(now, before, place="the top"):
    """Everything of `before` is still there. Fields may have been added."""
    if isinstance(before, dict):
        for name in before.keys() - {"generated_at", "llmb_run"}:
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


def test_runs_and_an_archive_open_whole(stored):
    assert len(stored.listed) == 4 and len(stored.report["configurations"]) == 3
    for line, before in (
        ("jobs --json", stored.listed),
        ("report --format json", stored.report),
        ("report runs.tar.zst --format json", stored.report),
    ):
        answer = stored.site.run(line)
        assert_holds(json.loads(answer.out), before)
        assert "WARNING" not in answer.err
    for job in stored.jobs.values():
        assert "BENCHMARK RESULTS" in stored.site.call(f"jobs show {job['job_id']}").out
    stored.site.call("jobs refresh 1 2 3")
    assert_holds(stored.site.json("jobs"), stored.listed)


@pytest.mark.parametrize("baseline", ["base.json", "runs.tar.zst"])
def test_a_baseline_judges_its_own_runs(stored, baseline):
    verdicts = json.loads(stored.site.call(f"compare --baseline {baseline} --json", code=None).out)
    assert [verdict["ratio"] for verdict in verdicts] == [1] * 3
    # On a busy machine a rank may well have been slow, which fails its configuration.
    for verdict, entry in zip(verdicts, stored.report["configurations"], strict=True):
        assert verdict["verdict"] == ("fail" if entry["slow_nodes"] else "pass")


@pytest.mark.parametrize("baseline", ["base.json", "runs.tar.zst"])
def test_a_baseline_is_planned_again_with_its_parameters(stored, baseline):
    planned = {job["workload"]: job for job in stored.site.plan(f"--baseline {baseline}")}
    assert planned.keys() == stored.jobs.keys()
    for before in stored.report["configurations"]:
        assert_holds(planned[before["workload"]]["params"], before["params"])


@pytest.mark.parametrize("key", ["pretrain_llama3.1", "finetune_granite"])
def test_todays_trainer_continues_a_checkpoint(stored, key, tmp_path):
    before, copy = stored.jobs[key], tmp_path / "run"
    shutil.copytree(before["run_dir"], copy)
    command = [*launcher(2), WORKLOADS / key / "train.py", "--spec", copy / "spec.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert [step["step"] for step in events(copy, "step")] == [1, 2, 3, 4, 5, 6, 5, 6]
    assert losses(copy) == pytest.approx(losses(before), abs=1e-5)


def test_todays_run_of_the_same_line_is_the_same_configuration(stored):
    site, key = stored.site, "finetune_granite"
    job = site.submit(f"-w {key} {LINES[key]} --wait")
    assert losses(job) == pytest.approx(losses(stored.jobs[key]), abs=1e-5)
    [entry] = json.loads(site.call(f"report -w {key} --format json").out)["configurations"]
    assert entry["tokens_per_s"]["n"] == 2
    [verdict] = site.json(f"compare --baseline base.json -w {key}", code=None)
    assert verdict["ratio"] and verdict["job_ids"] == [job["job_id"]]


def test_a_cancelled_job_is_resumed(stored):
    [job] = stored.site.json(f"jobs resume {stored.cancelled['job_id']} --wait")
    assert job["result"]["valid"]
    assert [step["step"] for step in events(job, "step")] == list(range(1, 13))


def test_the_releases_workloads_run_as_a_users_own(install, checkout):
    keys = sorted(folder.name for folder in (checkout / "workloads").iterdir())
    site = install(llmb_repo=str(checkout / "workloads"), workloads={"installed": keys})
    assert len(keys) == 7 and str(checkout) in site.call(f"list -w {keys[0]}").out
    training = ",".join(f"{key}_tiny" for key in keys if key != "microbenchmark_nodes")
    jobs = site.json(f"submit -w {training} -d fp32 --scale 1 --set max_steps=2 --wait")
    jobs += site.json(f"submit -w microbenchmark_nodes --scale 1 {QUICK_NODES} --wait")
    assert sorted(job["workload"] for job in jobs if job["result"]["valid"]) == keys


def test_every_released_name_imports():
    for name in NAMES.read_text().split():
        assert pkgutil.resolve_name(name) is not None
