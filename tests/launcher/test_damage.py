"""One bad file is reported and hides nothing else, and no repair loses or doubles a run."""

import json
import os
import shutil
import time

import pytest

from llmb_run.contract.errors import LaterRelease
from llmb_run.contract.records.events import EventWriter
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.records.summary import write_result
from llmb_run.jobs.tracking import finalise
from llmb_run.recipes.llmb_config import write_llmb_config
from llmb_run.runs.archive import archived_records
from llmb_run.runs.batch import Batch
from llmb_run.runs.record import read_record
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store, with_results
from support.large import pack
from support.recipes import new_run, recorded_check, recorded_run


@pytest.fixture
def site(install):
    return install(gpu_type="h100")


def records_of(site):
    warnings = []
    records = with_results(Store(site.dir).load(warnings.append), warnings.append)
    assert warnings == [damage.message for damage in records.damaged]
    return records


def job_ids(records):
    return [run.record.job_id for run in records.runs]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def replaced_by(make):
    def spoil(path):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
        make(path)

    return spoil


FAULTS = {
    "empty": lambda path: path.write_text(""),
    "cut short": lambda path: os.truncate(path, 150),
    "a list": lambda path: path.write_text("[]"),
    "a folder": replaced_by(os.mkdir),
    "a FIFO": replaced_by(os.mkfifo),
    "a dangling link": replaced_by(lambda path: path.symlink_to("nowhere")),
    "a loop": replaced_by(lambda path: path.symlink_to(path.name)),
    "oversized": lambda path: os.truncate(path, 2**36),
    "nested": lambda path: path.write_text("[" * 100_000),
}


@pytest.mark.parametrize("name", ["run.json", "result.json"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_named_and_hides_no_other_run(site, name, fault):
    recorded_run(site, 60_000)
    bad = recorded_run(site, 60_000).dir
    FAULTS[fault](bad / name)
    records = records_of(site)
    assert job_ids(records) == ["1"]
    [damage] = records.damaged
    assert damage.path == bad and str(bad / name) in damage.message


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("run.json", "submitted_at", "2026-01-01"),
        ("run.json", "submitted_at", 1e30),
        ("run.json", "scale", True),
        ("run.json", "job_id", 2),
        ("run.json", "env", {"A": []}),
        ("run.json", "params", {"seq_len": [1]}),
        ("run.json", "earlier_job_ids", None),
        ("result.json", "tokens_per_s", "9000"),
        ("result.json", "tokens_per_s", float("nan")),
        ("result.json", "tokens_per_s", -1),
        ("result.json", "valid", "no"),
        ("result.json", "ranks", [{"rank": 0}]),
    ],
)
def test_a_wrong_value_in_a_record_is_damage(site, name, field, value):
    recorded_run(site, 60_000)
    edit(recorded_run(site, 60_000).dir / name, **{field: value})
    listed = site.call("jobs --json")
    assert [job["job_id"] for job in json.loads(listed.out)] == ["1"]
    assert f"0002/{name} is damaged" in listed.err


@pytest.mark.parametrize("levels_up", [0, 1, 2, 3])
@pytest.mark.parametrize("make", [lambda path: path.touch(), lambda path: path.symlink_to("gone")])
def test_a_folder_that_has_been_replaced_is_reported(site, levels_up, make):
    recorded_run(site, 60_000, workload="pretrain_y")
    run_dir = recorded_run(site, 60_000).dir
    folder = [run_dir, *run_dir.parents][levels_up]
    replaced_by(make)(folder)
    records = records_of(site)
    assert job_ids(records) == ["1"] and [damage.path for damage in records.damaged] == [folder]


def test_only_a_folder_with_a_job_s_files_has_lost_its_record(site):
    lost = recorded_run(site, 60_000).dir
    (lost / "run.json").unlink()
    being_made = lost.with_name("0002")
    being_made.mkdir()
    for name in ("spec.json", "job.sbatch", ".run.json.5f3a"):
        (being_made / name).touch()
    lost.with_name("notes.txt").touch()
    lost.with_name("latest").symlink_to("gone")
    assert [damage.path for damage in records_of(site).damaged] == [lost]


def change_event(run, index, **changes):
    path = run.dir / "events.jsonl"
    events = [json.loads(line) for line in path.read_text().splitlines()]
    events[index] |= changes
    path.write_text("".join(json.dumps(event) + "\n" for event in events))


@pytest.mark.parametrize(
    ("index", "changes", "reason"),
    [
        (3, {"step_time_s": -1}, "line 4 of events.jsonl is damaged (step_time_s"),
        (3, {"step_time_s": 0}, "line 4 of events.jsonl is damaged (step_time_s"),
        (3, {"tokens": True}, "line 4 of events.jsonl is damaged (tokens"),
        (3, {"timed": "false"}, "line 4 of events.jsonl is damaged (timed"),
        (3, {"loss": float("nan")}, "line 4 of events.jsonl is damaged (loss"),
        (0, {"ranks": [0]}, "line 1 of events.jsonl is damaged (ranks"),
        (0, {"max_steps": 10**12}, "do not contain each of the"),
        (-1, {"rank_speeds": [1.0]}, "a speed for each of the 8 ranks"),
    ],
)
def test_damaged_events_give_no_valid_result(site, index, changes, reason):
    run = recorded_run(site, 60_000)
    change_event(run, index, **changes)
    result = write_result(run.dir)
    assert not result.valid and reason in result.invalid_reason


def test_a_garbled_finding_is_not_lost_but_an_earlier_attempt_s_last_line_may_be(site):
    run = recorded_check(site, lambda session: session.flag("ecc", "ECC errors"), nodes=["n1"])
    path = run.dir / "events-0.jsonl"
    start, finding, end = path.read_text().splitlines(keepends=True)
    path.write_text(start + finding + finding[:40] + "\n" + end)
    assert "line 3 of events-0.jsonl is damaged" in write_result(run.dir).invalid_reason
    path.write_text(start + finding[:40] + "\n" + start + finding + end)
    assert write_result(run.dir).valid


def test_working_a_result_out_anew_never_loses_a_good_one(site):
    run = recorded_run(site, 60_000)
    good = (run.dir / "result.json").read_text()
    events = run.dir / "events.jsonl"
    whole = events.read_text()
    warnings = []
    events.unlink()
    finalise(run, True, warnings.append)
    assert run.result.valid and "keeps its result" in warnings.pop()
    events.write_text(whole[:2000])
    finalise(run, True, warnings.append)
    assert not run.result.valid and "result.json.replaced-1" in warnings.pop()
    assert (run.dir / "result.json.replaced-1").read_text() == good
    events.write_text(whole)
    FAULTS["a folder"](run.dir / "result.json")
    finalise(run, True, warnings.append)
    assert (run.dir / "result.json").read_text() == good and not warnings


def test_a_later_release_s_events_give_no_result(site):
    run = new_run(site, 1)
    EventWriter(run.dir).append("start")
    change_event(run, 0, schema_version=2)
    with pytest.raises(LaterRelease):
        finalise(run, False, print)
    assert not (run.dir / "result.json").exists()


def described_run(site, job_ids=("7",), **record):
    """An ended local run with a llmb-config file for each of its jobs."""
    settings = {
        "workload_info": {"framework": "pytorch"},
        "model_info": {"model_size": "8b", "dtype": "bf16", "scale": 8, "gpu_type": "h100"},
        "cluster_info": {"llmb_install": str(site.dir)},
    }
    record |= {"scheduler": "local", "job_id": job_ids[-1], "submitted_at": time.time() - 3600}
    run = recorded_run(site, 60_000, settings=settings, **record)
    JobSpec("pretrain_x", "8b", "bf16", 8, "h100", {"seq_len": 1000}).save(run.dir / "spec.json")
    for number, job_id in enumerate(job_ids):
        run.save(job_id=job_id, earlier_job_ids=list(job_ids[:number]))
        write_llmb_config(run)
    return run


def outside_run(site):
    output_dir = str(site.dir / "workloads/pretrain_x")
    return described_run(site, launcher_type="sbatch", output_dir=output_dir)


@pytest.mark.parametrize("make", [described_run, outside_run])
@pytest.mark.parametrize("name", ["run.json", "result.json"])
@pytest.mark.parametrize("changes", [{"schema_version": 2}, {"priority": "high"}])
def test_rebuild_leaves_a_later_release_s_record_alone(site, make, name, changes):
    run = make(site)
    edit(run.dir / name, **changes)
    before = (run.dir / name).read_bytes()
    rebuilt = site.call("jobs rebuild")
    assert "0 of them newly found" in rebuilt.out and "later llmb-run" in rebuilt.err
    assert (run.dir / name).read_bytes() == before
    assert list(site.dir.glob("workloads/*/experiments/*/*")) == [run.dir]


@pytest.mark.parametrize("fault", ["empty", "cut short", "a folder", "a FIFO", "oversized"])
def test_rebuild_makes_one_run_of_a_resumed_one_and_keeps_the_damaged_record(site, fault):
    run = described_run(site, ("9", "10", "11"))
    FAULTS[fault](run.dir / "run.json")
    inode = (run.dir / "run.json").stat().st_ino
    assert "1 job(s) are recorded, 1 of them" in site.call("jobs rebuild").out
    assert (run.dir / "run.json.replaced-1").stat().st_ino == inode
    again = site.call("jobs rebuild")
    assert "1 job(s) are recorded, 0 of them" in again.out and not again.err
    [found] = records_of(site).runs
    assert (found.record.job_id, found.record.earlier_job_ids) == ("11", ["9", "10"])
    assert found.fault is None


@pytest.mark.parametrize("make", [described_run, outside_run])
def test_rebuild_repairs_a_run_in_its_place_and_keeps_its_sound_fields(site, make):
    run = make(site)
    edit(run.dir / "run.json", submitted_at="today", tag="nightly")
    site.call("jobs rebuild")
    records = records_of(site)
    [found] = records.runs
    assert (found.dir, found.record.id, found.record.tag) == (run.dir, run.record.id, "nightly")
    assert found.output_dir == run.output_dir and not records.damaged


def test_rebuild_replaces_no_sound_record_for_a_stray_description(site):
    run = described_run(site)
    text = (run.dir / "llmb-config_7.yaml").read_text()
    (run.dir / "llmb-config_8.yaml").write_text(text.replace("'7'", "'8'"))
    (run.dir / "llmb-config_9.yaml").write_text("a: " + "[" * 50 + "]" * 50)
    rebuilt = site.call("jobs rebuild")
    assert "llmb-config_8.yaml: it is not in" in rebuilt.err and "nested more than" in rebuilt.err
    assert read_record(run.dir) == run.record


def test_a_released_record_gets_the_batch_that_linked_it_last(site):
    run = recorded_run(site, 60_000)
    before = (run.dir / "run.json").read_bytes()
    for batch, linked_at in (("100-a", 9), ("200-b", 5)):
        link = site.dir / ".llmb/batches" / batch / "identity.0"
        link.parent.mkdir(parents=True)
        link.symlink_to(os.path.relpath(run.dir, link.parent))
        os.utime(link, (linked_at, linked_at), follow_symlinks=False)
    assert [found.record.batch for found in records_of(site).runs] == ["100-a"]
    assert (run.dir / "run.json").read_bytes() == before


@pytest.mark.parametrize("names_its_install", [True, False])
def test_a_copy_of_a_copy_of_an_install_uses_only_its_files(site, tmp_path, names_its_install):
    run = outside_run(site)
    if not names_its_install:
        run.save(settings={})
    elsewhere = new_run(site, 8, launcher_type="nemo", output_dir="/scratch/run")
    source = site.dir
    for name in ("copy", "second copy"):
        source = shutil.copytree(source, tmp_path / name)
        copied = Run.load(source / run.dir.relative_to(site.dir))
        assert copied.output_dir == source / "workloads/pretrain_x"
        copied.save()
    unmoved = Run.load(source / elsewhere.dir.relative_to(site.dir))
    assert unmoved.output_dir == elsewhere.output_dir


@pytest.mark.parametrize("fault", ["empty", "a folder", "a FIFO", "a dangling link", "lost"])
def test_damage_in_an_archive_is_named_and_hides_no_other_run(site, tmp_path, fault):
    recorded_run(site, 60_000)
    record = recorded_run(site, 60_000).dir / "run.json"
    (FAULTS | {"lost": os.unlink})[fault](record)
    archive = pack(tmp_path / "a.tar.zst", lambda tar: tar.add(site.dir / "workloads", "root"))
    with archived_records(archive, print) as records:
        [damage] = records.damaged
        assert job_ids(records) == ["1"]
        assert f"{archive}:pretrain_x/experiments/x_gpus8/0002" in damage.message


@pytest.mark.parametrize("level", [0, 1, 2])
def test_what_an_archive_had_to_leave_out_still_holds_its_gate_back(site, tmp_path, level):
    recorded_run(site, 60_000, name="pretrain_x_8b_bf16")
    site.call("report -o base.json")
    recorded_run(site, 60_000, name="pretrain_x_8b_bf16")
    slow = recorded_run(site, 30_000, name="pretrain_x_8b_bf16", scale=16)
    spoiled = [slow.dir / "result.json", slow.dir, slow.dir.parent][level]
    replaced_by(os.mkfifo)(spoiled)
    site.call("archive -o", tmp_path / "a.tar.zst")
    done = site.call("compare --baseline base.json", tmp_path / "a.tar.zst", code=3)
    assert "INCONCLUSIVE" in done.out and "pretrain_x_8b_bf16_gpus16" in done.err


@pytest.mark.parametrize("name", [".DS_Store", "notes.txt"])
def test_a_stray_file_is_not_taken_for_a_batch(site, name):
    store = Store(site.dir)
    batch = Batch.create(store)
    (site.dir / ".llmb/batches" / name).write_text("")
    assert [folder.name for folder in Batch.folders(store)] == [batch.id]
