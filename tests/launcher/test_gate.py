"""The gate over weeks: history, unfinished and damaged runs, repairs, and what is filtered."""

import csv
import io
import json
import os
import shutil
import time
from datetime import datetime, timedelta
from xml.etree import ElementTree

import pytest

from llmb_run import api
from llmb_run.jobs import tracking
from llmb_run.runs.run import Status
from llmb_run.runs.store import Store
from support.recipes import finish_run, new_run, recorded_run

pytestmark = pytest.mark.slow

USUAL = [60_000, 60_300, 59_700]
HALF = [rate / 2 for rate in USUAL]
SLOW_NODE1 = [1, 1, 1, 1, 1, 0.5, 1, 1]
DAY_S = 86_400


@pytest.fixture(autouse=True)
def scheduler(monkeypatch):
    """The states that the scheduler reports, by job id. Other runs keep their stored state."""
    states = {}

    def refresh(runs, *arguments, **options):
        for run in runs:
            if state := states.get(run.record.job_id):
                run.status = Status(state, run.record.job_id)
        return []

    monkeypatch.setattr(tracking, "refresh", refresh)
    return states


def night(site, days_ago, rates=USUAL, **settings):
    """A batch with a run at each of these rates."""
    began = time.time() - days_ago * DAY_S
    settings.setdefault("batch", f"night{days_ago}")
    return [
        recorded_run(site, rate, submitted_at=began + number, **settings)
        for number, rate in enumerate(rates)
    ]


def job_ids(runs):
    return [run.record.job_id for run in runs]


@pytest.fixture
def site(install):
    made = install()
    night(made, 40)
    made.call("report --output base.json")
    return made


def verdicts(site, code, more="", baseline="base.json"):
    return json.loads(site.call(f"compare --baseline {baseline} --json {more}", code=code).out)


def as_released(path):
    """Rewrite a report's JSON with only the fields that the first release wrote."""
    content = json.loads(path.read_text())
    for entry in content["configurations"]:
        for name in ("resources", "qualifiers", "submitted_at", "checksums", "measurements"):
            del entry[name]
        for name in ("logical_time", "loss", "step_breakdown_s"):
            del entry[name]
        entry["overrides"].pop("cpus_per_node", None)
    path.write_text(json.dumps(content))


def test_good_nights_do_not_hide_a_bad_one(site):
    for days_ago in range(12, 2, -1):
        night(site, days_ago)
    bad = night(site, 2, HALF)
    site.call("archive --output runs.tar.zst")
    for source in ("", "runs.tar.zst"):
        [verdict] = verdicts(site, 3, source)
        assert (verdict["verdict"], verdict["job_ids"]) == ("fail", job_ids(bad))
        assert verdict["ratio"] == pytest.approx(0.5)
    assert verdicts(site, 3, "--all-runs")[0]["ratio"] == pytest.approx(10.5 / 11)
    repaired = night(site, 1)
    assert verdicts(site, 0)[0]["job_ids"] == job_ids(repaired)


@pytest.mark.parametrize(
    ("latest", "outcome"),
    [(HALF, "fail"), ([55_500] * 3, "fail"), ([30_000, 30_000, 60_000], "inconclusive")],
)
def test_with_no_batch_on_record_the_newest_runs_still_count(site, latest, outcome):
    night(site, 2, [*USUAL * 12, *latest], batch=None)
    assert verdicts(site, 3)[0]["verdict"] == outcome
    night(site, 1, batch=None)  # a pause tells one submission from the next
    verdicts(site, 0)


@pytest.mark.parametrize(
    ("earlier", "latest", "outcome", "earlier_runs"),
    [
        ([], [58_000], "inconclusive", 0),
        ([58_000, 58_100, 57_900] * 3, [58_000], "pass", 9),
        ([56_200, 56_100, 56_300] * 3, [56_200], "fail", 9),
        # These do not agree with the latest batch, or it is below the threshold by itself.
        (USUAL * 3, [57_500], "inconclusive", 0),
        ([58_000] * 9 + [40_000], [58_000], "inconclusive", 0),
        ([59_000] * 9, [50_000, 59_000, 68_000], "inconclusive", 0),
        ([58_000, 58_100, 57_900] * 3, [56_700], "inconclusive", 9),
        ([56_500] * 9, [55_000], "fail", 0),
    ],
)
def test_history_narrows_the_interval_only_while_it_agrees(
    site, earlier, latest, outcome, earlier_runs
):
    night(site, 2, earlier)
    night(site, 1, latest)
    [verdict] = verdicts(site, None)
    assert (verdict["verdict"], verdict["earlier_runs"]) == (outcome, earlier_runs)
    assert verdict["ratio"] == pytest.approx(sum(latest) / len(latest) / 60_000)


@pytest.mark.parametrize(("latest", "resumed"), [(HALF, 60_000), (USUAL * 10, 30_000)])
def test_a_run_resumed_from_an_older_batch_neither_hides_nor_is_hidden(site, latest, resumed):
    older = f"{time.time_ns() - 3 * DAY_S * 10**9}-a"
    night(site, 2, latest)
    night(site, 1, [resumed], batch=older, earlier_job_ids=["0"])
    assert verdicts(site, 3)[0]["ratio"] == pytest.approx(0.5)


def test_the_late_part_of_a_batch_is_not_hidden_by_the_rest(site):
    night(site, 5, USUAL * 15, batch="long")
    night(site, 1, [30_000], batch="long")
    assert verdicts(site, 3)[0]["verdict"] == "fail"


@pytest.mark.parametrize("is_released", [False, True])
def test_runs_older_than_the_baseline_are_not_current(install, is_released):
    site = install()
    night(site, 3, [90_000], tag="old")
    night(site, 2, tag="good")
    site.call("report --tag good --output base.json")
    if is_released:
        as_released(site.dir / "base.json")
    for flags in ("", "--all-runs"):
        assert "no run since the baseline" in verdicts(site, 3, flags)[0]["reason"]
    assert "missing" in verdicts(site, 3, "--tag old")[0]["reason"]


def test_a_later_baseline_from_elsewhere_takes_all_runs(site, install):
    other = install("other")
    night(other, 50)
    assert "--all-runs" in verdicts(other, 3, baseline=site.dir / "base.json")[0]["reason"]
    verdicts(other, 0, "--all-runs", site.dir / "base.json")


def test_no_run_since_the_baseline_does_not_pass_and_max_age_fails_it(install):
    site = install()
    night(site, 3)
    site.call("report --output base.json")
    [verdict] = verdicts(site, 3, "--junit out.xml")
    assert verdict["verdict"] == "inconclusive" and "no run since the baseline" in verdict["reason"]
    assert ElementTree.parse(site.dir / "out.xml").getroot().get("errors") == "1"
    assert "no run since" in site.call("report --baseline base.json --format markdown").out
    assert verdicts(site, 3, "--max-age 1w")[0]["verdict"] == "fail"
    night(site, 2)
    assert site.call("compare --baseline base.json --max-age 3d").err == ""
    assert "48.0 hours ago" in verdicts(site, 3, "--max-age 24h")[0]["reason"]
    assert not api.open_install(site.dir).compare(site.dir / "base.json", max_age=timedelta(1))
    assert "24h or 24d" in site.call("compare --baseline base.json --max-age 24", code=1).err


@pytest.mark.parametrize("flags", ["", "--max-age 1w", "--all-runs"])
@pytest.mark.parametrize("completed", [0, 2])
def test_a_cancelled_batch_does_not_pass_on_the_one_before(site, flags, completed):
    night(site, 2)
    night(site, 1, USUAL[:completed])
    [cancelled] = night(site, 0.9, [1], state="CANCELLED", batch="night1")
    [verdict] = verdicts(site, 3, flags)
    assert verdict["verdict"] == "inconclusive"
    assert f"cancelled: job {cancelled.record.job_id}" in verdict["reason"]
    night(site, 0.5)
    verdicts(site, 0, flags)


@pytest.mark.parametrize("other", [{"env": {"A": "1"}}, {"workload": "pretrain_y"}])
def test_other_cancelled_work_blocks_the_gate_only_until_the_next_batch(site, other):
    night(site, 3)
    night(site, 2, [1], state="CANCELLED", **other)
    verdicts(site, 3)
    night(site, 1)
    assert "was not judged: job 7" in site.call("compare --baseline base.json").err


def test_a_later_batch_of_other_work_does_not_excuse_a_cancelled_one(site):
    night(site, 3)
    night(site, 2, [1], state="CANCELLED")
    night(site, 1, env={"A": "1"})
    assert [item["verdict"] for item in verdicts(site, 3)] == ["inconclusive", "pass"]


def on_nodes(*names):
    hosts = [names[rank * len(names) // 8] for rank in range(8)]
    return {
        "ranks": [{"rank": n, "host": host, "device": "cuda:0"} for n, host in enumerate(hosts)]
    }


def spread(site, days_ago, speeds):
    """A batch with a run on each of these groups of nodes, at its share of the usual speed."""
    for nodes, speed in speeds:
        night(site, days_ago, [60_000 * speed], start=on_nodes(*nodes.split()))


@pytest.mark.parametrize("flags", ["", "--all-runs"])
@pytest.mark.parametrize("speed", [0.6, 0.9])
def test_a_slow_node_among_the_repeats_fails_the_gate(site, flags, speed):
    spread(site, 2, [(f"n{n}", speed if n == 7 else 1) for n in range(1, 33)])
    [verdict] = verdicts(site, 3, flags)
    assert (verdict["verdict"], verdict["slow_nodes"]) == ("fail", ["n7"])
    assert verdict["ratio"] > 0.98 and f"on n7 at {speed:.0%}" in verdict["reason"]
    assert "--exclude n7" in site.call("compare --baseline base.json", code=3).out
    exported = site.call("report --baseline base.json --format prometheus").out
    of_n7 = [line for line in exported.splitlines() if 'node="n7"' in line]
    values = {line.partition("{")[0]: float(line.split()[-1]) for line in of_n7}
    assert (values["llmb_findings"], values["llmb_node_speed_ratio"]) == (1, pytest.approx(speed))
    spread(site, 1, [(f"n{n}", 1) for n in range(1, 33)])
    verdicts(site, 0, flags)


@pytest.mark.parametrize(
    ("odd", "outcome", "told"),
    [
        ([("a b", 0.7)], "fail", "on a+b at 70%"),
        ([("a", 0.7), ("a", 1)], "inconclusive", "unsteady"),
        ([("a", 0.96)], "pass", ""),
        ([("a", 1.3)], "pass", ""),
    ],
)
def test_other_uneven_repeats(site, odd, outcome, told):
    spread(site, 1, [*((f"n{n}", 1) for n in range(20)), *odd])
    [verdict] = verdicts(site, None)
    assert (verdict["verdict"], verdict["slow_nodes"]) == (outcome, [])
    assert told in (verdict["reason"] or "")


def test_a_slow_node_fails_whatever_the_baseline_holds(site):
    spread(site, 2, [("a", 2), ("b", 2), ("c", 1.2)])
    assert verdicts(site, 3)[0]["slow_nodes"] == ["c"]
    verdicts(site, 0, "--threshold 0.5")
    night(site, 1)
    for node, rate in {"a": 100, "b": 100, "c": 60}.items():
        night(site, 1, [rate], start=on_nodes(node), workload="pretrain_y")
    assert [item["slow_nodes"] for item in verdicts(site, 3)] == [[], ["c"]]


def with_loss(run, first, last):
    path = run.dir / "result.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"loss": {"first": first, "last": last}})
    )


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize(
    ("last", "outcome"), [(50_000, "fail"), (0.9, "fail"), (0.47, "pass"), (0, "inconclusive")]
)
def test_a_loss_unlike_the_baselines_does_not_pass(site, is_released, last, outcome):
    if is_released:
        as_released(site.dir / "base.json")
    odd = night(site, 1)[1]
    with_loss(odd, last, last)  # the baseline's ends at 0.45
    [verdict] = verdicts(site, None)
    assert verdict["verdict"] == outcome
    assert outcome == "pass" or f"job {odd.record.job_id} ended at" in verdict["reason"]


def test_a_loss_that_rises_fails_with_no_loss_to_compare_with(site):
    with_loss(night(site, 2, workload="pretrain_y")[0], 11, 40)
    with_loss(night(site, 1)[0], 11, 40)
    content = json.loads((site.dir / "base.json").read_text())
    del content["configurations"][0]["loss"]
    site.write("base.json", json.dumps(content))
    for folder in site.dir.glob("workloads/pretrain_x/experiments/*/000[123]"):
        shutil.rmtree(folder)
    of_baseline, other = verdicts(site, 3)
    assert "no loss to compare" in of_baseline["warnings"][0]
    for verdict in (of_baseline, other):
        assert verdict["verdict"] == "fail" and "40 after starting at 11" in verdict["reason"]


def with_breakdown(runs, **parts):
    seconds = {"data": 0.02, "compute": 0.7, "communication": 0.2, "optimizer": 0.08} | parts
    for run in runs:
        path = run.dir / "result.json"
        stored = json.loads(path.read_text())
        stored["step_time_s"]["mean"] = sum(seconds.values())
        path.write_text(json.dumps(stored | {"step_breakdown_s": seconds, "bound_by": "compute"}))


def test_a_verdict_says_which_part_of_the_step_grew(install):
    site = install()
    with_breakdown(night(site, 3))
    site.call("report --output base.json")
    with_breakdown(night(site, 2), data=0.04)
    assert verdicts(site, 0)[0]["step_growth_s"] == {}
    with_breakdown(night(site, 1, [rate / 1.31 for rate in USUAL]), communication=0.5, compute=0.71)
    [verdict] = verdicts(site, 3)
    assert verdict["step_growth_s"] == {"communication": pytest.approx(0.3)}
    out = site.call("compare --baseline base.json", code=3).out
    assert "communication grew from 0.2 to 0.5 s" in out and "compute" not in out


def test_a_run_dated_in_the_future_does_not_meet_max_age(site):
    night(site, -2)
    verdicts(site, 0)
    assert "48.0 hours in the future" in verdicts(site, 3, "--max-age 24h")[0]["reason"]


@pytest.mark.parametrize(
    ("state", "record", "reason"),
    [
        ("PENDING", {}, "job 7 is PENDING"),
        ("RUNNING", {"batch": "night2"}, "job 7 is RUNNING"),
        ("UNKNOWN", {"env": {"A": "1"}}, "job 7 is UNKNOWN"),
        ("PENDING", {"workload": "pretrain_y"}, "job 7 is PENDING"),
        ("COMPLETED", {"launcher_type": "sbatch"}, "job 7 completed with no result"),
    ],
)
def test_a_newer_job_with_no_result_is_inconclusive(site, scheduler, state, record, reason):
    night(site, 2)
    newer = new_run(site, 8, **{"batch": "tonight"} | record)
    scheduler[newer.record.job_id] = state
    [verdict] = [item for item in verdicts(site, 3, "--junit out.xml") if item["verdict"] != "pass"]
    assert verdict["verdict"] == "inconclusive" and reason in verdict["reason"]
    assert reason in ElementTree.parse(site.dir / "out.xml").find(".//error").get("message")
    verdicts(site, 0, "--until 1h")


def test_a_job_stuck_in_an_older_batch_holds_nothing_up(site, scheduler):
    stuck = new_run(site, 8, batch="old", submitted_at=time.time() - 5 * DAY_S)
    scheduler[stuck.record.job_id] = "PENDING"
    night(site, 1)
    verdicts(site, 0)


@pytest.mark.parametrize("name", ["result.json", "run.json"])
def test_a_damaged_record_is_inconclusive_where_it_may_matter(site, name):
    night(site, 2)
    [failed] = night(site, 1, [1], state="FAILED")
    (failed.dir / name).write_text("")
    site.call("archive --output runs.tar.zst")
    for source in ("", "runs.tar.zst"):
        [verdict] = verdicts(site, 3, source)
        assert verdict["verdict"] == "inconclusive" and f"0007/{name}" in verdict["reason"]
    assert "cannot be a baseline" in site.call("compare --baseline runs.tar.zst", code=1).err
    shutil.rmtree(failed.dir)
    verdicts(site, 0)

    [other] = night(site, 1, [1], workload="pretrain_y", name="pretrain_y_8b_bf16")
    (other.dir / name).write_text("{")
    assert [item["verdict"] for item in verdicts(site, 3)] == ["pass", "inconclusive"]
    verdicts(site, 0, "-w pretrain_x")
    shutil.rmtree(other.dir)

    (failed.dir.with_name("0001") / name).write_text("{")  # one of the baseline's own runs
    verdicts(site, 0)


def link_checks(slow_links=(), slow_nodes=()):
    pairs = [{"nodes": ["node0", "node1"], "gb_per_s": 20.0}]
    return {"node_checks": {"pairs": pairs, "slow_links": slow_links, "slow_nodes": slow_nodes}}


@pytest.mark.parametrize(
    ("fault", "note", "excluded"),
    [
        ({"speeds": SLOW_NODE1}, "slow: node1", True),
        ({"end": link_checks(slow_nodes=["node1"])}, "slow: node1", True),
        ({"end": link_checks([["node0", "node1"]])}, "slow link: node0-node1", False),
    ],
)
def test_a_slow_node_or_link_fails_until_it_is_retested(site, fault, note, excluded):
    [slow] = night(site, 3, [60_000], **fault)
    path = slow.dir / "result.json"
    # As it was once stored: with warnings, and with the node benchmark's own field.
    stored = json.loads(path.read_text().replace('"fail"', '"warn"')) | fault.get("end", {})
    path.write_text(json.dumps(stored))
    out = site.call("compare --baseline base.json", code=3).out
    assert "1 failing finding(s); job 4: Slow" in out and ("--exclude node1" in out) == excluded
    assert "--exclude node0" not in out and note in site.call("jobs").out

    elsewhere = [{"rank": n, "host": f"other{n // 4}", "device": "cuda:0"} for n in range(8)]
    night(site, 2, start={"ranks": elsewhere})
    out = site.call("compare --baseline base.json").out
    assert "not tested since: Slow" in out and ("--exclude node1" in out) == excluded

    night(site, 1, [60_000], end=link_checks())
    for line in ("compare --baseline base.json", "report", "report --baseline base.json"):
        out = site.call(line).out
        assert "in job 4, and passed when retested in job 8" in out
        assert "--exclude" not in out and "Slow" not in out
    [finding] = json.loads(site.call("report --json").out)["configurations"][0]["findings"]
    assert finding["retested_by"] == "8"


@pytest.mark.parametrize(
    "later",
    [{"batch": "night2"}, {"workload": "pretrain_y"}, {"state": "FAILED"}, {"scale": 6}],
    ids=["a repeat", "other work", "a failed run", "fewer devices"],
)
def test_what_is_no_retest(site, later):
    [slow] = night(site, 2, [60_000], speeds=SLOW_NODE1)
    recorded_run(site, 60_000, submitted_at=slow.record.submitted_at + 60, **later)
    assert "--exclude node1" in site.call("report").out


def test_a_job_that_failed_and_then_passed_reads_as_retested(site):
    night(site, 2, [1], state="NODE_FAIL")
    verdicts(site, 3)
    night(site, 1)
    assert "retested and passed: job 4 (by 7)" in site.call("compare --baseline base.json").out
    out = site.call("report").out
    assert "retested: job 7 passed" in out and "gave no valid result" not in out


def test_a_report_shows_before_and_after_apart(site):
    night(site, 2, [45_000])
    night(site, 1, HALF)
    for form in ("table", "markdown"):
        out = site.call(f"report --baseline base.json --format {form}").out
        before, after = out.split("Before: the baseline")[1].split("After: the judged runs")
        assert "60,000" in before and "30,000" in after and "60,000" not in after
        assert "45,000" not in out and "utlier" not in out and "1 earlier run(s)" in out
    rows = csv.DictReader(io.StringIO(site.call("report --baseline base.json --format csv").out))
    assert [(row["period"], row["tokens_per_s_mean"], row["verdict"]) for row in rows] == [
        ("after", "30000.0", ""),
        ("before", "60000.0", ""),
        ("verdict", "", "fail"),
    ]
    api.open_install(site.dir).compare(site.dir / "base.json", output=site.dir / "next.json")
    content = json.loads((site.dir / "next.json").read_text())
    assert content["before"][0]["metrics"]["tokens_per_s"]["mean"] == pytest.approx(60_000)
    assert content["earlier_job_ids"] == ["4"] and content["verdicts"][0]["verdict"] == "fail"
    night(site, 0.5, HALF)
    assert verdicts(site, 0, baseline="next.json")[0]["baseline"] == pytest.approx(30_000)


def cpus(count, is_set=False, **more):
    overrides = {"cpus_per_node": count} if is_set else {}
    return {"resources": {"cpus_per_node": count, "nodes": 2, **more}, "overrides": overrides}


def labels(site):
    rows = csv.DictReader(io.StringIO(site.call("report --format csv").out))
    return {row["configuration"].partition(" x8")[2].strip(): int(row["runs"]) for row in rows}


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([cpus(1, True), cpus(8, True)], {"cpus_per_node=1": 1, "cpus_per_node=8": 1}),
        ([cpus(1), cpus(8), cpus(8)], {"cpus_per_node=1": 1, "cpus_per_node=8": 2}),
        ([cpus(8), cpus(8, partition="b")], {"": 1, "partition=b": 1}),
        ([cpus(8), cpus(8) | {"overrides": {"time_limit": "2h"}}], {"": 2}),
        # Released records have no resources.
        (
            [{}, {"overrides": {"cpus_per_node": 8}}, cpus(1), cpus(8, True)],
            {"": 2, "cpus_per_node=8": 2},
        ),
    ],
)
def test_resources_tell_configurations_apart(install, records, expected):
    site = install()
    for record in records:
        recorded_run(site, 60_000, **record)
    assert labels(site) == expected


@pytest.mark.parametrize("recorded", [True, False])
def test_each_share_of_a_node_is_held_against_its_own_reference(install, recorded):
    site = install()
    unrecorded = {} if recorded else {"resources": None}
    night(site, 3, HALF, **cpus(1) | unrecorded)
    night(site, 3, USUAL, **cpus(8, True) | unrecorded)
    site.call("report --output base.json")
    night(site, 2, USUAL, **cpus(8, True))
    assert [item["verdict"] for item in verdicts(site, 3)] == ["inconclusive", "pass"]
    night(site, 1, HALF, **cpus(1))
    assert [item["ratio"] for item in verdicts(site, 0)] == pytest.approx([1, 1])


def test_a_released_baseline_matches_todays_runs_of_the_same_request(install):
    site = install()
    night(site, 3, overrides={"cpus_per_node": 8})
    site.call("report --output base.json")
    as_released(site.dir / "base.json")
    latest = night(site, 1, **cpus(8, True))
    assert verdicts(site, 0)[0]["job_ids"] == job_ids(latest)


def test_a_change_of_config_does_not_leave_the_gate_on_older_runs(install):
    site = install()
    night(site, 4, **cpus(8))
    site.call("report --output base.json")
    night(site, 3, **cpus(8))
    night(site, 2, HALF, **cpus(2, True))  # an experiment
    verdicts(site, 0)
    night(site, 1, HALF, **cpus(4))
    assert "cpus_per_node: 8 -> 4" in verdicts(site, 3)[0]["reason"]


def test_another_device_or_partition_is_compared(install):
    site = install()
    night(site, 3, **cpus(8))
    site.call("report --output base.json")
    night(site, 2, gpu_type="b200", **cpus(16))
    night(site, 1, HALF, **cpus(8, partition="b"))
    assert [(item["verdict"], item["changes"]) for item in verdicts(site, 3)] == [
        ("pass", ["cpus_per_node: 8 -> 16"]),
        ("fail", ["partition: unset -> b"]),
    ]


def test_times_and_durations_filter_everywhere(site):
    night(site, 2, [50_000])
    night(site, 0.5, [40_000])
    day = f"{datetime.now() - timedelta(days=2):%Y-%m-%d}"
    opened = api.open_install(site.dir)
    for flags, arguments, expected in (
        ("--since 24h", {"since": timedelta(hours=24)}, ["5"]),
        ("--since 1w --until 1d2h", {"since": "1w", "until": "26H"}, ["4"]),
        (f"--since {day} --until {day}", {"since": day, "until": day}, ["4"]),
    ):
        assert [
            job["job_id"] for job in json.loads(site.call(f"jobs --json {flags}").out)
        ] == expected
        assert [job.job_id for job in opened.jobs(**arguments)] == expected
        assert opened.report(**arguments).configurations[0].job_ids == expected
        assert verdicts(site, 3, flags)[0]["job_ids"] == expected
    for flags in ("--since 2026-03", "--until soon", "--since ''", "--since 99999999w"):
        assert "takes a time" in site.call(f"report {flags}", code=1).err
    assert "Swap them" in site.call("jobs --since 1h --until 2h", code=1).err


@pytest.mark.parametrize("flags", ["--tag nightyl", "--batch 7", "--tag ''", "--since 1h"])
def test_a_filter_that_matches_nothing_does_not_pass(site, flags):
    assert "No run matches" in site.call(f"compare --baseline base.json {flags}", code=3).err


class Limited:
    """An install whose stand-in Slurm takes only as many jobs as it has room for."""

    def __init__(self, site, room):
        self.site = site
        self.room = room

    def submit(self, flags, room=99, states=(), rate=10_000):
        """Submit, and end the new jobs in these states, or else well."""
        self.room.write_text(str(room))
        self.site.call(f"submit {flags}", code=None)
        runs = Store(self.site.dir).load(pytest.fail).runs
        states = iter(states)
        for run in runs:
            if not (run.dir / "result.json").exists():
                finish_run(run, rate, next(states, "COMPLETED"))


@pytest.fixture
def limited(install, tmp_path, monkeypatch):
    room = tmp_path / "room"
    sbatch = (
        f"room=$(cat {room})\n"
        "[ $room -gt 0 ] || { echo 'sbatch: error: AssocMaxSubmitJobLimit' >&2; exit 1; }\n"
        f"echo $((room - 1)) > {room}; echo $$"
    )
    folder = tmp_path / "bin"
    folder.mkdir()
    for name, script in {"sbatch": sbatch, "squeue": "", "sacct": "", "scontrol": ""}.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("LLMB_SKIP_PP", "1")
    return Limited(install(slurm={"gpu_partition": "gpu"}, gpus_per_node=2), room)


@pytest.mark.parametrize("room", [0, 1])
def test_what_a_batch_never_sent_does_not_pass_on_older_runs(limited, room):
    site = limited.site
    line = "-w microbenchmark_nodes --scale 1,2 --tag nightly"
    limited.submit(line)
    site.call("report --output base.json")
    limited.submit(line)
    verdicts(site, 0)
    limited.submit(line, room)
    for flags in ("", "--tag nightly --since 1h"):
        unsent = [
            item["scale"] for item in verdicts(site, 3, flags) if "never submitted" in str(item)
        ]
        assert unsent == [1, 2][: 2 - room]
    limited.submit("--resume")
    verdicts(site, 0)


def test_a_failed_repeat_fails_its_batch_until_resume_replaces_it(limited):
    site = limited.site
    line = "-w microbenchmark_nodes --scale 1 -r 3"
    limited.submit(line)
    site.call("report --output base.json")
    limited.submit(line, room=2)
    assert "is missing 1 of its 3 runs" in verdicts(site, 3)[0]["reason"]
    limited.submit(line, states=["FAILED"])
    assert "1 run(s) failed" in verdicts(site, 3)[0]["reason"]
    limited.submit("--resume")
    assert "retested and passed" in site.call("compare --baseline base.json").out
    assert len(api.open_install(site.dir).plan(baseline=site.dir / "base.json").jobs) == 1


@pytest.mark.parametrize("skews_h", [(0, 0, -5), (0, 5, 0), (5, 0, 0), (0, -5, -9)])
def test_the_order_of_batches_does_not_depend_on_a_clock(limited, skews_h):
    site = limited.site
    time_ns = time.time_ns

    def submit(skew_h, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "time_ns", lambda: time_ns() + skew_h * 3600 * 10**9)
            patch.setattr(time, "time", lambda: time.time_ns() / 1e9)
            limited.submit("-w microbenchmark_nodes --scale 1 -r 2", **options)

    submit(skews_h[0])
    site.call("report --output base.json")
    submit(skews_h[1])
    verdicts(site, 0)
    submit(skews_h[2], rate=5_000)
    site.call("archive --output runs.tar.zst")
    for source in ("", "runs.tar.zst"):
        assert verdicts(site, 3, source)[0]["ratio"] == pytest.approx(0.5)
    submit(-24)
    verdicts(site, 0)
    submit(-48, room=0)
    assert "never submitted" in verdicts(site, 3)[0]["reason"]
    limited.submit("--resume")
    verdicts(site, 0)


def test_a_variant_that_was_sent_does_not_stand_in_for_what_was_not(limited):
    site = limited.site
    line = "-w microbenchmark_nodes --scale 1"
    limited.submit(line)
    site.call("report --output base.json")
    limited.submit(line)
    tasks = [{"overrides": {"env": {"A": 1}}}, {}]
    jobs = {"microbenchmark_nodes_default": {"dtypes": ["fp32"], "scales": [1], "tasks": tasks}}
    site.write("jobs.yaml", json.dumps(jobs))
    limited.submit("-f jobs.yaml", room=1)
    usual, variant = verdicts(site, 3)
    assert "never submitted" in usual["reason"] and variant["env"] == {"A": "1"}


def test_a_damaged_plan_may_hide_what_was_never_sent(limited):
    site = limited.site
    line = "-w microbenchmark_nodes --scale 1"
    limited.submit(line)
    site.call("report --output base.json")
    limited.submit(line, room=0)
    max(site.dir.glob(".llmb/batches/*/batch.json")).write_text("{")
    assert "batch.json is damaged" in verdicts(site, 3)[0]["reason"]
    limited.submit(line)
    verdicts(site, 0)
