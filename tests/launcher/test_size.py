"""Memory grows slowly with large runs, and oversized input is refused at a stated limit."""

import contextlib
import dataclasses
import json
import os
import tarfile
import tracemalloc

import pytest
import zstandard

from llmb_run.cli.terminal.progress import showing_progress
from llmb_run.cli.views.jobs import print_jobs_json
from llmb_run.contract.files import to_json
from llmb_run.contract.records.events import ECHO_PREFIX, stream_events
from llmb_run.contract.records.summary import summarise, write_result
from llmb_run.jobs.tracking import finalise
from llmb_run.runs import archive as archive_reader
from llmb_run.runs.logs.relay import ingest_log
from llmb_run.runs.result_file import read_result
from llmb_run.runs.run import Run
from support.large import long_events, pack
from support.recipes import new_run, recorded_run

MEMBER = "root/pretrain_x/experiments/x_gpus8/0009"


@pytest.fixture
def site(install):
    return install(gpu_type="h100")


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def long_run(site, steps):
    run = new_run(site, 1)
    with (run.dir / "events.jsonl").open("w") as file:
        file.writelines(json.dumps(event) + "\n" for event in long_events(steps))
    return run


def echoed(steps):
    for number, event in enumerate(long_events(steps), 1):
        yield f"line {number}\n"
        yield f"{ECHO_PREFIX}{json.dumps(event | {'number': number})}\n"


def follow(run):
    with showing_progress([run]) as update:
        update()


def test_a_large_result_reads_as_any_other(site):
    speeds = [1 + rank / 1e5 for rank in range(599)] + [0.5]
    run = recorded_run(site, 60_000, 600, speeds=speeds)
    plain = summarise(stream_events(run.dir))
    stored = read_result(run.dir)
    assert type(stored.ranks) is list and [rank.speed for rank in stored.ranks] == speeds
    assert stored == plain and plain == stored
    assert json.loads(to_json(stored)) == json.loads(to_json(plain))
    assert dataclasses.asdict(stored) == dataclasses.asdict(plain)
    assert dataclasses.replace(stored, slow_ranks=[3]).ranks == plain.ranks


@pytest.mark.parametrize("count", [0, 2, 201])
def test_jobs_printed_one_at_a_time_are_laid_out_as_one_list(site, capsys, count):
    print_jobs_json([recorded_run(site, 60_000, 1)] * count)
    text = capsys.readouterr().out
    assert len(json.loads(text)) == count
    assert text == json.dumps(json.loads(text), indent=None if count > 200 else 2) + "\n"


@pytest.mark.slow
def test_listing_large_runs_takes_a_few_bytes_for_each_rank(site):
    ranks = 1024
    folder = recorded_run(site, 60_000, ranks).dir

    def listing(count):
        runs = [Run.load(folder) for _ in range(count)]
        with open(os.devnull, "w") as sink, contextlib.redirect_stdout(sink):  # noqa: PTH123
            return peak_bytes(lambda: print_jobs_json(runs))

    listing(1)
    assert (listing(12) - listing(2)) / (10 * ranks) < 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "bytes_a_step"),
    [
        (lambda run: finalise(run, False, print), 150),
        (lambda run: write_result(run.dir), 150),
        (follow, 10),
    ],
)
def test_a_long_run_takes_a_few_bytes_for_each_step(site, work, bytes_a_step):
    work(long_run(site, 10))
    short, long = long_run(site, 1000), long_run(site, 6000)
    growth = peak_bytes(lambda: work(long)) - peak_bytes(lambda: work(short))
    assert growth / 5000 < bytes_a_step


@pytest.mark.slow
def test_a_relayed_log_is_merged_without_being_held(site):
    run = new_run(site, 1)
    ingest_log(run, "1", "".join(list(echoed(4000))[:3000]))
    rotated = (line for number, line in enumerate(echoed(4000)) if number >= 1000)
    assert peak_bytes(lambda: ingest_log(run, "1", rotated)) < 300_000
    assert write_result(run.dir).timed_steps == 3998
    assert run.log.read_text().splitlines() == [f"line {number}" for number in range(1, 4003)]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda file: file.truncate(2**36), "longer than 32 MB"),
        (lambda file: file.write(b"[" * 100_000 + b"\n"), "nested more than 200 deep"),
        (lambda file: file.write(b"[" * 300 + b"]" * 300 + b"\n"), "nested more than 200 deep"),
        (lambda file: file.write(b"[" + b"0," * 4_100_000 + b"0]\n"), "4,000,000 values"),
    ],
)
def test_an_event_line_beyond_a_limit_is_named(site, spoil, reason):
    run = long_run(site, 5)
    with (run.dir / "events.jsonl").open("ab") as file:
        spoil(file)
    result = write_result(run.dir)
    assert not result.valid
    assert "line 8 of events.jsonl" in result.invalid_reason and reason in result.invalid_reason


def header(name, size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size = size
    member.type = kind
    return member.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("opening", "message"),
    [
        (header(f"{MEMBER}/events.jsonl", 2**36), "unpacks to over 1 GB and 1,000 times"),
        (header("root/other", 2**36), "unpacks to over 1 GB and 1,000 times"),
        (header("long", 2**32, tarfile.GNUTYPE_LONGNAME), "header is larger than 1 MB"),
        (header("pax", 0, tarfile.XHDTYPE) * 1500, "is not a complete .tar.zst"),
        (header("root/empty", 0) * 2000, "members, nearly all empty"),
    ],
    ids=["record", "other member", "long name", "chained headers", "members"],
)
def test_an_archive_beyond_a_limit_is_refused_before_it_is_read(
    site, monkeypatch, opening, message
):
    monkeypatch.setattr(archive_reader, "_FREE_MEMBERS", 1000)
    bomb = site.write("bomb.tar.zst", zstandard.compress(opening + bytes(2**21)))
    assert message in site.call("report", bomb, code=1).err


@pytest.mark.slow
def test_an_oversized_record_in_an_archive_hides_no_other(site, tmp_path):
    recorded_run(site, 60_000)
    os.truncate(recorded_run(site, 60_000).dir / "result.json", 70 * 2**20)
    archive = pack(tmp_path / "a.tar.zst", lambda tar: tar.add(site.dir / "workloads", "root"))
    reported = site.call("report --json", archive)
    assert json.loads(reported.out)["configurations"][0]["job_ids"] == ["1"]
    assert "result.json is damaged (it is larger than 64 MB)" in reported.err
