"""The restart drill on a real Slurm, and its time breakdown against clocks of the test's own."""

import json
import signal
from datetime import datetime
from pathlib import Path

import pytest

from llmb_run.contract.records.launches import read_launches
from support import eventually
from support.install import ANY_RANK_SPEED, events, losses, sets
from support.recipes import patched_workload

pytestmark = [pytest.mark.train, pytest.mark.slurm]

WORK = sets(max_steps=12, checkpoint_interval=6, timing_warmup_steps=1)
LLAMA = f"-w pretrain_llama3.1_tiny -d fp32 --scale 2 {ANY_RANK_SPEED} {WORK}"
# Notes when rank 0 begins and ends each step, save and load. In the drill's job the steps are long
# enough to tell apart, and each attempt's first one compiles for 0.8 s.
STOPWATCH = """
import dataclasses, json, os, time
from llmb_run.train import checkpoint, loop

def watch(owner, name, change=lambda result: result):
    original = getattr(owner, name)

    def watched(*arguments, **options):
        began = time.time()
        result = change(original(*arguments, **options))
        if os.environ["RANK"] == "0":
            with open("stopwatch.jsonl", "a") as file:
                print(json.dumps([name, began, time.time()]), file=file)
        return result

    setattr(owner, name, watched)

extra_s = [0.8]

def slowly(outcome):
    compiled = bool(extra_s)
    time.sleep(0.2 + (extra_s.pop() if compiled else 0))
    return dataclasses.replace(outcome, compiled=compiled)

if "STOPWATCH" in os.environ:
    watch(loop, "run_step", slowly)
    watch(checkpoint.Checkpoints, "save")
    watch(checkpoint.Checkpoints, "restore")
"""


def accounted(cluster, job):
    """The starts and ends of the job's attempts, in order, once sacct shows it as completed."""
    options = ("--duplicates", "--allocations", "--noheader", "--parsable2")
    text = cluster.ask("sacct", *options, f"--jobs={job['job_id']}", "--format=Start,End,State")
    moments = [cell for row in text.splitlines() for cell in row.split("|")[:2]]
    return text.endswith("COMPLETED") and [datetime.fromisoformat(m).timestamp() for m in moments]


@pytest.mark.long
def test_a_drill_recovers_by_a_requeue_and_every_second_is_accounted_for(
    install, cluster, short_tmp
):
    workload = patched_workload(short_tmp / "repo", "pretrain_llama3.1", STOPWATCH)
    site = install(cluster=cluster, **workload)
    job = site.submit(f"{LLAMA} --set restart_drill=true --env STOPWATCH=1")
    plain = site.submit(LLAMA)
    folder = Path(job["run_dir"])
    eventually((folder / "drill").exists, 180)
    cluster.start_now(job["job_id"])
    assert site.finished(job)["state"] == site.finished(plain)["state"] == "COMPLETED"
    assert [step["step"] for step in events(job, "step")] == [*range(1, 10), *range(7, 13)]
    assert losses(job) == pytest.approx(losses(plain), abs=1e-6)
    assert "SIGKILL" in (folder / f"slurm-{job['job_id']}.out").read_text()
    assert len(json.loads(site.call("report --format json").out)["configurations"]) == 2

    result = json.loads((folder / "result.json").read_text())
    parts, [recovery] = result["time_breakdown_s"], result["recoveries"]
    assert result["valid"] and recovery["drill"] and recovery["requeued"]
    assert recovery["lost_steps"] == 3
    began, killed, restarted, ended = eventually(lambda: accounted(cluster, job))
    rows = [json.loads(line) for line in (folder / "stopwatch.jsonl").read_text().splitlines()]
    steps = [row[1:] for row in rows if row[0] == "run_step"]
    step_s = [end - start for start, end in steps]
    _, load_s = [end - start for name, start, end in rows if name == "restore"]
    usual_s = result["step_time_s"]["median"]
    by_stopwatch = {
        "compiling": step_s[0] + step_s[9] - 2 * usual_s,
        "productive": sum(step_s[1:6] + step_s[10:]) + 2 * usual_s,
        "repeated": sum(step_s[6:9]),
        "saving": sum(end - start for name, start, end in rows if name == "save"),
        "loading": load_s,
    }
    assert {part: parts[part] for part in by_stopwatch} == pytest.approx(
        by_stopwatch, rel=0.1, abs=0.25
    )
    # sacct counts whole seconds, and a busy machine takes a moment to start a script.
    assert sum(parts.values()) == pytest.approx(ended - began, abs=2)
    assert parts["waiting"] == pytest.approx(restarted - killed, abs=2)
    startup_s = steps[0][0] - began + steps[9][0] - restarted - load_s
    assert parts["startup"] == pytest.approx(startup_s, abs=3)
    assert recovery["detection"] == pytest.approx(killed - steps[8][1], abs=2)
    assert recovery["total"] == pytest.approx(steps[11][1] - steps[8][1], rel=0.1, abs=1)


def test_a_real_failure_of_a_drills_job_is_not_requeued(install, cluster, short_tmp):
    dying = f"import os; os.kill(os.getpid(), {signal.SIGKILL.value})"
    site = install(cluster=cluster, **patched_workload(short_tmp / "repo", "pretrain_gpt3", dying))
    job = site.submit(f"-w pretrain_gpt3_tiny -d fp32 --scale 1 {WORK} --set restart_drill=true")
    assert site.finished(job, code=2)["state"] == "FAILED"
    # Nor after the drill has taken place.
    Path(job["run_dir"], "drill").touch()
    [resumed] = site.json(f"jobs resume {job['job_id']} --wait", code=2)
    assert resumed["state"] == "FAILED"
    assert len(read_launches(Path(job["run_dir"]))) == 2
