"""`llmb-run history` on run directories: its formats, its filters and its index."""

import csv
import io
import json
import os
import shutil
from pathlib import Path

import pytest

from llmb_run.config.cluster.model import read_cluster
from llmb_run.runs.run import Status
from llmb_run.site.doctor.sharing import sharing_checks
from llmb_run.watch.history import index
from support.nightlies import moment, night, nightly_run
from support.outside_runs import ended
from support.recipes import new_run, recorded_check

HOSTILE = "=<script>$x$"


@pytest.fixture
def site(install):
    return install(gpu_type="h100", slurm={"gpu_partition": "gpu", "cpu_partition": "cpu"})


@pytest.fixture
def runs(site):
    """Ten nights. A new driver and a slow device come on the sixth, and the third fails."""
    made = []
    for number in range(10):
        is_late = number >= 5
        options = {
            "state": "FAILED" if number == 2 else "COMPLETED",
            "start": {"versions": {"driver": HOSTILE if is_late else "575"}},
            "speeds": [1.0] * 7 + [0.7 if is_late else 1.0],
        }
        rate = (45_000 if is_late else 50_000) + 50 * number
        made.append(nightly_run(site, number, rate, tag="nightly", **options))
    return made


def history(site, line=""):
    content = json.loads(site.call(f"history --json {line}").out)
    del content["generated_at"]
    return content


def test_the_table_dates_the_loss_and_names_its_causes(site, runs):
    out = site.call("history").out
    assert f"loss of 9.5% on {night(5)}" in out  # medians of 50,100 and 45,350
    assert f"driver: 575 -> {HOSTILE}; slow nodes: none -> node1" in out
    assert "██x██▁▁▁▁▁" in out.replace("▇", "█").replace("▂", "▁")
    assert "--exclude node1\n" in out and "broke off" in out


@pytest.mark.train  # for matplotlib
def test_a_steady_decline_is_a_gradual_loss_in_every_format(site):
    for number in range(14):
        nightly_run(site, number, 50_000 * 0.98**number)
    out = site.call("history").out
    assert f"gradual loss of 23.1% from {night(1)} to {night(13)}" in out and "steady" not in out
    [change] = history(site)["configurations"][0]["trends"][0]["changes"]
    assert change["is_gradual"] and change["is_loss"] and change["end_night"] == night(13)
    assert change["relative"] == pytest.approx(0.98**13 - 1, abs=1e-4)
    page = site.call("history --format html").out
    assert "1 metric(s) below an earlier level" in page and "-23.1% </text>" in page


def test_csv_and_json_have_a_row_for_each_run(site, runs):
    table = list(csv.DictReader(io.StringIO(site.call("history --format csv").out)))
    rows = history(site)["runs"]
    job_ids = [run.record.job_id for run in runs]
    assert [row["job_id"] for row in table] == [row["job_id"] for row in rows] == job_ids
    assert float(table[1]["tokens_per_s"]) == rows[1]["metrics"]["tokens_per_s"] == 50_050
    assert (table[2]["outcome"], table[2]["tokens_per_s"], rows[2]["metrics"]) == ("failed", "", {})
    assert (table[9]["flagged_nodes"], table[9]["version of driver"]) == ("node1", f"'{HOSTILE}")


def test_filters_and_an_archive(site, runs):
    nightly_run(site, 3, 9000, scale=4)
    assert len(history(site, "--tag nightly")["runs"]) == 10
    assert len(history(site, "--scale 4 -w pretrain_x -d bf16 -s 8b")["runs"]) == 1
    narrowed = history(site, f"--since {night(7)} --until {night(8)}")
    assert [row["night"] for row in narrowed["runs"]] == [night(7), night(8)]
    assert "no run to show" in site.call("history --batch none").err
    assert "--since takes" in site.call("history --since soon", code=1).err
    site.call("archive --output all.tar.zst")
    assert history(site, "all.tar.zst") == history(site)


@pytest.mark.slow
def test_both_pages_chart_the_trend(site, runs):
    pytest.importorskip("matplotlib")
    for command in ("history", "report"):
        site.call(f"{command} -o page.html")
        page = (site.dir / "page.html").read_text()
        chart = page[page.index("<h2>Night by night") :]
        assert "-9.5% </text>" in chart and "a run failed" in chart
        assert "=&lt;script&gt;$x$" in page and "<script" not in page
    assert "1 metric(s) below an earlier level" in site.call("history --format html").out
    assert "Too few nights" in site.call("history --format html --batch none").out


def test_accepts_runs_speak_of_nodes_and_are_no_configuration(site):
    def report(session):
        for device, rate in enumerate([700, 500 if session.node == "n2" else 700]):
            session.measure("matmul", rate, "TFLOPS", "higher", device=f"cuda:{device}")

    for number in range(3):
        tag = f"accept-2025030{number + 1}-020000-abcd"
        recorded_check(site, report, tag=tag, submitted_at=moment(number))
    content = history(site)
    assert not content["configurations"]
    statuses = [(node["node"], node["status"]) for node in content["nodes"]]
    assert statuses == [("n2", "slow"), ("n1", "ok"), ("n3", "ok")]
    assert "matmul at 71% on 3 of 3 nights" in site.call("history").out


def test_a_record_without_resources_is_in_the_line_of_the_same_request(site):
    for hour, resources in enumerate([None, {"nodes": 2}, {"nodes": 2, "partition": "b"}]):
        nightly_run(site, 0, 9000, hour, resources=resources)
    labels = [row["configuration"] for row in history(site)["runs"]]
    assert labels == ["pretrain_x_8b bf16 x8"] * 2 + ["pretrain_x_8b bf16 x8 partition=b"]


def test_the_trials_of_tune_are_left_out_unless_their_tag_is_given(site):
    tag = "tune-20250301-020000-abcd"
    nightly_run(site, 0, 9000, tag=tag)
    assert history(site)["runs"] == history(site)["nodes"] == []
    assert len(history(site, f"--tag {tag}")["runs"]) == 1


def test_an_outside_recipe_has_a_trend_or_says_that_it_has_no_figure(site):
    for number in range(8):
        line = "iteration {}/ 50 | elapsed time per iteration (ms): {} | lm loss: 2.0E+00 |\n"
        log = "".join(line.format(step, 1000 if number < 4 else 1200) for step in range(1, 51))
        ended(site, log, submitted_at=moment(number))
    ended(site, "hello", workload="inference_y", framework="other", submitted_at=moment(7))
    unread, trained = history(site)["configurations"]
    [change] = trained["trends"][0]["changes"]
    assert (change["night"], change["is_loss"], change["after"]) == (night(4), True, 1.2)
    assert unread["nights"] == [{"night": night(7), "runs": 1, "valid": 0, "failed": 0}]
    assert "no value" in site.call("history").out


@pytest.fixture
def indexed(site, runs, monkeypatch):
    """The file of an index that holds all the runs."""
    monkeypatch.setattr(index, "SETTLES_S", 0)
    history(site)
    return site.dir / f".llmb/history-{os.getuid()}.json.gz"


def test_the_index_spares_the_reading_and_changes_nothing(site, indexed, monkeypatch):
    monkeypatch.setattr(index, "SETTLES_S", 3600)
    expected = history(site)  # from the files, which now count as too new
    monkeypatch.setattr(index, "SETTLES_S", 0)
    history(site)
    whole = indexed.read_bytes()
    for damaged in (b"", whole[:-9], whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]):
        indexed.write_bytes(damaged)
        assert history(site) == expected
    monkeypatch.setattr("llmb_run.runs.store.read_record", None)
    assert history(site) == expected
    monkeypatch.undo()
    monkeypatch.setattr(index, "SETTLES_S", 0)
    indexed.unlink()
    indexed.mkdir()  # so that it cannot be written, as in a read-only install
    assert history(site) == expected


def test_the_index_hides_no_edit_damage_or_removal(site, runs, indexed):
    edited = runs[0].dir / "result.json"
    times = edited.stat()
    edited.write_text(edited.read_text().replace('"tokens_per_s": 50000', '"tokens_per_s": 60000'))
    os.utime(edited, ns=(times.st_atime_ns, times.st_mtime_ns))
    (runs[1].dir / "result.json").write_text("{")
    (runs[3].dir / "run.json").unlink()
    shutil.rmtree(runs[4].dir)
    for _ in range(2):
        content = history(site)
        assert content["runs"][0]["metrics"]["tokens_per_s"] == 60_000
        assert (len(content["runs"]), len(content["damaged"])) == (7, 2)
    answer = site.call("history")
    assert "2 record(s) cannot be read" in answer.out and answer.err.count("Skipped") == 2


def test_the_index_is_private_and_the_doctor_lets_it_be(site, indexed):
    for folder in filter(Path.is_dir, (site.dir, *site.dir.rglob("*"))):
        folder.chmod(0o2775)
    assert indexed.stat().st_mode & 0o077 == 0
    assert [check.status for check in sharing_checks(read_cluster(site.config, print))] == ["ok"]


def test_a_job_that_may_yet_change_is_asked_about_every_time(site, indexed, monkeypatch):
    waiting = new_run(site, 8, job_id="9001")
    failed = nightly_run(site, 11, 1, state="FAILED")
    failed.status = Status("FAILED", failed.record.job_id, requeueable=True)
    failed.remember_status()
    asked = []

    def poll(_, runs):
        asked.append({run.dir for run in runs})
        return [run.status if run.status.ended else Status("PENDING", "9001") for run in runs]

    monkeypatch.setattr("llmb_run.schedulers.slurm.scheduler.Slurm.poll", poll)
    for _ in range(2):
        assert "1 run(s) have not ended" in site.call("history").out
    assert asked == [{waiting.dir, failed.dir}] * 2
