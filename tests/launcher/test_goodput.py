"""A job's time and its restarts: from its records to the report, the gate, history and the export.

The jobs are played on a clock of their own, which also notes what each second was spent on.
"""

import csv
import io
import json
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from llmb_run.contract.records.summary import write_result
from support.install import sets
from support.nightlies import moment
from support.recipes import end_run, new_run, record_exit

PARTS = ("startup", "compiling", "productive", "saving", "loading", "repeated", "waiting", "other")
SAVING = {"params": {"checkpoint_interval": 4}, "incidental_params": ["checkpoint_interval"]}
LLAMA = "-w pretrain_llama3.1_tiny -d fp32 --scale 1"
SLURM = {"slurm": {"gpu_partition": "gpu", "cpu_partition": "cpu"}}


class Job:
    """Ten steps of 2 s, with a checkpoint after every fourth."""

    def __init__(self, folder, save_s=3.0, load_s=5.0, import_s=20.0, drill=False):
        self.dir, self.save_s, self.load_s, self.import_s = folder, save_s, load_s, import_s
        self.drill = drill
        self.now = 1_700_000_000.0
        # How far the ranks' clock is ahead of the script's.
        self.skew = 0
        self.spent = Counter()
        self.began = None
        self.id = "1"

    def spend(self, part, seconds):
        self.spent[part] += seconds
        self.now += seconds

    def write(self, name, **fields):
        with (self.dir / name).open("a") as file:
            file.write(json.dumps(fields) + "\n")

    def event(self, kind, **fields):
        self.write("events.jsonl", event=kind, **fields, time=self.now + self.skew)

    def launch(self):
        self.began = self.now
        self.write("launches.jsonl", job_id=self.id, began=self.began, ended=None)
        self.spend("startup", 7)

    def exit(self, part="other"):
        self.spend(part, 4)
        self.write("launches.jsonl", job_id=self.id, began=self.began, ended=self.now)

    def train(self, first, last, lost_from=99, compiles=True, **start):
        started_at = self.now + self.skew
        self.spend("startup", self.import_s)
        if first > 1:
            self.spend("loading", self.load_s)
            self.event("restore", step=first - 1, bytes=2 * 10**9, load_s=self.load_s)
        fields = {"launched_at": self.began, "process_started_at": started_at} | start
        ranks = [{"rank": 0, "host": "n1", "device": "cpu"}]
        sizes = {"first_step": first, "max_steps": 10, "planned_world_size": 1}
        self.event("start", ranks=ranks, **sizes, restart_drill=self.drill, **fields)
        self.spend("startup", 0.5)
        for step in range(first, last + 1):
            extra_s = 11 * (step == first)
            self.spend("compiling" if compiles else "startup", extra_s)
            self.spend("repeated" if step >= lost_from else "productive", 2)
            figures = {"step_time_s": 2 + extra_s, "loss": 1, "tokens": 1000}
            compiled = compiles and step == first
            self.event("step", step=step, timed=step > first + 1, compiled=compiled, **figures)
            if step % 4 == 0 and self.save_s:
                self.spend("saving", self.save_s)
                times = {"save_s": self.save_s, "stall_s": self.save_s}
                self.event("checkpoint", step=step, bytes=2 * 10**9, **times)
        if last == 10:
            self.spend("other", 6)
            self.event("end", status="completed")

    def attempt(self, first, last, **options):
        self.launch()
        self.train(first, last, **options)
        if last < 10:
            if self.drill:
                self.event("drill", step=last, rank=0)
            self.spend("other", 3)
            self.event("end", status="failed", reason="rank 1 died")
        self.exit()
        return self

    def restarted(self, wait_s=120, job_id="1"):
        self.attempt(1, 6, lost_from=5)
        self.id = job_id
        self.spend("waiting", wait_s)
        return self.attempt(5, 10)

    def checked_result(self):
        result = write_result(self.dir)
        assert result.valid, result.invalid_reason
        assert vars(result.time_breakdown_s) == pytest.approx({p: self.spent[p] for p in PARTS})
        assert result.goodput == pytest.approx(20 / self.spent.total())
        return result


@pytest.mark.parametrize("compiles", [True, False])
def test_warm_up_steps_are_productive_apart_from_the_first_ones_extra_time(tmp_path, compiles):
    result = Job(tmp_path).attempt(1, 10, compiles=compiles).checked_result()
    figures = {"bytes": 2 * 10**9, "save_s": 3, "load_s": None, "stall_s": 3, "saves": 2}
    assert vars(result.checkpoint) == figures | {"background": False}
    assert not result.recoveries


def test_a_drill_gives_each_phase_of_its_recovery(tmp_path):
    [recovery] = Job(tmp_path, drill=True).restarted().checked_result().recoveries
    phases = {"detection": 7, "waiting": 120, "startup": 27.5, "loading": 5, "compiling": 11}
    expected = {**phases, "repeated": 4, "total": 174.5, "lost_steps": 2, "drill": True}
    assert vars(recovery) == pytest.approx(expected | {"requeued": True})


def test_a_drill_that_never_happened_is_not_a_valid_run(tmp_path):
    Job(tmp_path, drill=True).attempt(1, 10)
    assert "drill did not take place" in write_result(tmp_path).invalid_reason


def test_attempts_that_die_at_every_stage(tmp_path):
    job = Job(tmp_path)
    job.launch()  # before its ranks exist
    job.exit("startup")
    job.spend("waiting", 30)
    job.attempt(1, 3, lost_from=1)  # before any checkpoint
    job.spend("waiting", 40)
    job.launch()  # with its node, which records nothing
    job.train(1, 7, lost_from=5)
    job.spend("waiting", 300)
    job.launch()  # while it sets up
    job.spend("startup", 9)
    job.event("end", status="failed", reason="no data", before_start=True)
    job.exit("startup")
    job.spend("waiting", 5 * 3600)  # until someone resumes it
    early, crash = job.attempt(5, 10).checked_result().recoveries
    assert (early.lost_steps, early.detection, early.loading, early.waiting) == (3, 7, 0, 40)
    assert (crash.lost_steps, crash.detection, crash.startup) == (3, None, 20 + 27.5)
    assert crash.total == 300 + 5 * 3600 + 47.5 + 5 + 11 + 6


def test_a_background_save_costs_only_its_stall(tmp_path):
    job = Job(tmp_path, save_s=0)
    job.launch()
    job.train(1, 6, lost_from=5)
    job.spend("saving", 0.25)
    job.event("checkpoint", step=4, bytes=9, save_s=4.0, stall_s=0.25, background=True)
    job.exit()
    job.save_s = 3  # the last save is waited for
    figures = job.attempt(5, 10).checked_result().checkpoint
    assert (figures.save_s, figures.stall_s, figures.background) == (4, 0.25, True)


@pytest.mark.parametrize("skew", [-250, 250])
def test_a_script_on_a_host_with_another_clock_keeps_the_sum(tmp_path, skew):
    job = Job(tmp_path)
    job.skew = skew
    job.restarted()
    parts = write_result(tmp_path).time_breakdown_s
    assert parts.total == pytest.approx(job.spent.total())
    assert (parts.waiting, parts.productive, parts.repeated) == (120, 20, 4)
    # Only the time before and after the ranks can be misplaced.
    assert abs(parts.startup - job.spent["startup"]) <= 2 * 7


def test_a_restart_on_a_node_whose_clock_is_behind_changes_only_the_wait(tmp_path):
    job = Job(tmp_path).attempt(1, 6, lost_from=5)
    job.now -= 200
    job.attempt(5, 10).checked_result()


def test_a_cut_off_script_that_ends_after_the_restart_is_ignored(tmp_path):
    job = Job(tmp_path)
    job.launch()
    job.train(1, 6, lost_from=5)
    first = job.began
    job.spend("waiting", 60)
    job.attempt(5, 10)
    job.write("launches.jsonl", job_id="1", began=first, ended=job.now)
    job.checked_result()


def test_ranks_that_torchrun_restarts_share_one_launch(tmp_path):
    job = Job(tmp_path)
    job.launch()
    job.train(1, 6, lost_from=5)
    job.spend("waiting", 8)
    job.train(5, 10)
    job.exit()
    job.checked_result()


def test_by_hand_a_job_begins_with_its_process_and_a_completed_one_is_not_an_attempt(tmp_path):
    job = Job(tmp_path).restarted()
    job.began = None
    job.spend("waiting", 86_400)
    job.spent.clear()
    job.train(1, 6, lost_from=5)
    job.spend("waiting", 50)
    job.train(5, 10)
    assert job.checked_result().checkpoint.saves == 2


def test_no_figure_is_made_up(tmp_path):
    names = ("older", "damaged", "failed")
    for name in names:
        (tmp_path / name).mkdir()
    older = Job(tmp_path / "older", save_s=0)
    older.attempt(1, 6, launched_at=None, process_started_at=None).event("checkpoint", step=4)
    Job(tmp_path / "damaged").attempt(1, 10).write("launches.jsonl", began="noon")
    Job(tmp_path / "failed").attempt(1, 6)
    assert write_result(older.dir).checkpoint is None
    older.attempt(5, 10)
    results = [write_result(tmp_path / name) for name in names]
    assert [result.valid for result in results] == [True, True, False]
    assert {(result.goodput, result.time_breakdown_s) for result in results} == {(None, None)}


@pytest.mark.parametrize("wrong", [{"save_s": -1}, {"bytes": "9 GB"}, {"stall_s": [1]}])
def test_an_impossible_checkpoint_event_is_damage(tmp_path, wrong):
    Job(tmp_path).attempt(1, 10).event("checkpoint", step=8, **wrong)
    assert f"({next(iter(wrong))} is missing or has an" in write_result(tmp_path).invalid_reason


def recorded(site, play=lambda job: job.attempt(1, 10), record=SAVING, **settings):
    run = new_run(site, 1, **record)
    play(Job(run.dir, **settings))
    return end_run(run)


def test_the_launcher_adds_the_time_after_the_ranks_wrote_the_result(install):
    site = install()
    run = new_run(site, 1, scheduler="kubeflow")
    job = Job(run.dir)
    job.launch()
    job.train(1, 10)
    write_result(run.dir)
    job.exit()
    record_exit(run.dir, run.record.job_id)
    site.call("jobs")
    stored = json.loads((run.dir / "result.json").read_text())
    assert sum(stored["time_breakdown_s"].values()) == pytest.approx(job.spent.total())


def test_every_view_has_the_figures(install):
    site = install()
    recorded(site, Job.restarted, drill=True)
    expected = {
        "goodput (share)": 20 / 249,
        "job_time part=waiting (s)": 120,
        "checkpoint_size (GB)": 2,
        "checkpoint_save (s)": 3,
        "checkpoint_stall (s)": 3,
        "checkpoint_load (s)": 5,
        "recovery (s)": 174.5,
        "recovery_phase phase=detection (s)": 7,
    }
    [row] = csv.DictReader(io.StringIO(site.call("report --format csv").out))
    assert {name: float(row[f"{name} median"]) for name in expected} == pytest.approx(expected)
    [run] = json.loads(site.call("history --json").out)["runs"]
    assert {name: run["measurements"][name] for name in expected} == pytest.approx(expected)
    families = text_string_to_metric_families(site.call("report --format prometheus").out)
    exported = {
        f"{labels['name']} {labels.get('detail', '')}".strip() + f" ({labels['unit']})": value
        for family in families
        if family.name == "llmb_measurement"
        for _, labels, value, *_ in family.samples
    }
    assert {name: exported[name] for name in expected} == pytest.approx(expected)
    text = " ".join(site.call("report").out.split())
    assert "8.0% 55.0 s 22.0 s 20.0 s 6.0 s 5.0 s 4.0 s 120.0 s 17.0 s" in text
    assert "recovery s lower 174.5" in text and "job_time" not in text
    shown = " ".join(site.call("jobs show 1").out.split())
    assert "Checkpoint: 2 GB, save 3.00 s, load 5.00 s Goodput: 8.0% of 249.0 s" in shown
    assert "Drill recovery: 174.5 s, 2 step(s) lost (detection 7.0 s, waiting 120.0 s" in shown


@pytest.mark.train  # for matplotlib
def test_the_page_has_the_breakdown(install):
    site = install()
    recorded(site, Job.restarted, drill=True)
    assert "120.0 s" in site.call("report --format html").out


def gate(site, code):
    compared = site.call("compare --baseline base.json --json", code=code)
    [verdict] = json.loads(compared.out)
    return verdict, compared.err


@pytest.mark.parametrize(
    ("before", "after", "failed"),
    [
        ({}, {"import_s": 200, "save_s": 5.5}, None),
        ({}, {"save_s": 9}, "checkpoint_save"),
        ({"save_s": 0.05}, {"save_s": 0.6}, None),
        # Someone resumed it the next day, or the baseline's run was restarted by chance.
        ({}, {"play": lambda job: job.restarted(86_400)}, None),
        ({"play": Job.restarted}, {}, None),
        ({"play": Job.restarted}, {"play": lambda job: job.restarted(86_400)}, None),
    ],
)
def test_the_gate_fails_a_save_only_if_it_is_far_slower(install, before, after, failed):
    site = install()
    recorded(site, **before)
    site.call("report --output base.json")
    recorded(site, **after)
    verdict, warnings = gate(site, 3 if failed else 0)
    assert verdict["metric"] == (failed or "tokens_per_s") and not warnings


@pytest.mark.parametrize(
    ("wait_s", "settings", "failed"),
    [
        (250, {"import_s": 35}, []),
        (600, {}, ["recovery"]),
        (120, {"import_s": 80}, ["recovery_phase"]),
        (120, {"load_s": 14}, ["checkpoint_load"]),
    ],
)
def test_the_gate_judges_a_drill_and_its_phases(install, wait_s, settings, failed):
    site = install()
    recorded(site, Job.restarted, drill=True)
    site.call("report --output base.json")
    recorded(site, lambda job: job.restarted(wait_s), drill=True, **settings)
    verdict, _ = gate(site, 3 if failed else 0)
    assert [item["metric"] for item in verdict["metrics"] if item["verdict"] != "pass"] == failed


def test_a_drill_that_someone_resumed_hours_later_neither_passes_nor_fails(install):
    site = install()
    recorded(site, Job.restarted, drill=True)
    site.call("report --output base.json")
    recorded(site, lambda job: job.restarted(5 * 3600, job_id="2"), drill=True)
    verdict, _ = gate(site, 3)
    assert verdict["verdict"] == "inconclusive" and "did not measure recovery" in verdict["reason"]


def test_only_one_side_need_have_saved(install):
    site = install()
    recorded(site, save_s=0, play=lambda job: job.attempt(1, 10, launched_at=None))
    site.call("report --output base.json")
    recorded(site)
    assert gate(site, 0)[0]["not_judged"] == ["checkpoint_save"]
    site.call("report --output base.json")
    recorded(site, save_s=0)
    assert "did not measure it: checkpoint_save." in gate(site, 0)[1]


@pytest.mark.parametrize(
    ("value", "outcome"),
    [
        ({"name": "checkpoint_save", "mean": 2.5}, "fail"),
        ({"name": "checkpoint_save", "mean": 3.1}, "pass"),
        ({"name": "checkpoint_load", "mean": 9}, "inconclusive"),
        ({"name": "goodput", "mean": 0.5}, "fail"),
        ({"name": "goodput", "mean": 0.2}, "pass"),
        ({"name": "job_time", "labels": {"part": "startup"}, "mean": 20}, "fail"),
    ],
)
def test_a_value_by_hand_is_held_to_the_usual_threshold(install, value, outcome):
    site = install()
    recorded(site)
    work = {"workload": "pretrain_x", "model_size": "8b", "dtype": "bf16", "scale": 1}
    site.write("base.json", json.dumps({"configurations": [work | {"measurements": [value]}]}))
    assert gate(site, code=None)[0]["verdict"] == outcome


def test_an_edited_value_loses_its_wide_margin(install):
    site = install()
    recorded(site)
    baseline = json.loads(site.call("report --format json").out)
    measurements = baseline["configurations"][0]["measurements"]
    next(item for item in measurements if item["name"] == "checkpoint_save")["mean"] = 2.5
    site.write("base.json", json.dumps(baseline))
    recorded(site)
    assert gate(site, 3)[0]["metric"] == "checkpoint_save"


def test_history_dates_a_slower_save(install):
    site = install()
    for night in range(16):
        save_s = (3 if night < 10 else 12) + 0.1 * (night % 3)
        recorded(site, record=SAVING | {"submitted_at": moment(night)}, save_s=save_s)
    [configuration] = json.loads(site.call("history --json", code=None).out)["configurations"]
    changes = {
        trend["name"]: [(change["night"], change["is_loss"]) for change in trend["changes"]]
        for trend in configuration["trends"]
    }
    assert changes == {"tokens_per_s": [], "checkpoint_save": [("2025-03-11", True)]}


@pytest.mark.parametrize(
    ("config", "flags", "fix"),
    [
        (SLURM, sets(checkpoint_interval=0), "Set checkpoint_interval to 2 or more"),
        (SLURM, sets(checkpoint_interval=1), "Set checkpoint_interval to 2 or more"),
        (SLURM, sets(checkpoint_interval=20, max_steps=30), "needs 31 steps"),
        (SLURM, sets(checkpoint_interval=4, max_steps=9, timing_warmup_steps=5), "needs 10 steps"),
        (SLURM, sets(checkpoint_interval=4, max_requeues=0), "Set max_requeues to 1 or more"),
        (SLURM, f"{sets(checkpoint_interval=4)} --slurm-arg no-requeue", "Remove sbatch's"),
        ({}, sets(checkpoint_interval=4), "Use `scheduler: slurm`"),
    ],
)
def test_a_drill_that_cannot_work_is_refused(install, config, flags, fix):
    site = install(**config)
    refused = site.call(f"submit {LLAMA} --set restart_drill=true {flags}", code=1)
    assert fix in " ".join(refused.err.split()) and not list(site.dir.glob("workloads/*"))
