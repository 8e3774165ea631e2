"""Measurements and findings, from recorded runs to reports and verdicts."""

import csv
import io
import json
from xml.etree import ElementTree

import pytest

from llmb_run.contract.errors import UserError
from support.recipes import end_run, recorded_check, recorded_run

USUAL = {"n1": 2.0, "n2": 2.2, "n3": 3.0}


def latencies(site, by_node, unit="ms", better="lower", name="latency", **labels):
    def report(session):
        if by_node[session.node] is not None:
            session.measure(name, by_node[session.node], unit, better, **labels)

    return recorded_check(site, report, nodes=list(by_node))


@pytest.fixture
def site(install):
    made = install()
    for factor in (0.99, 1, 1.01):
        latencies(made, {node: value * factor for node, value in USUAL.items()})
    made.call("report --output base.json")
    return made


def verdict_of(site, code, baseline="base.json"):
    [verdict] = json.loads(site.call(f"compare --baseline {baseline} --json", code=code).out)
    return verdict


def hand_written(site, *measurements):
    reference = {"workload": "check_x", "model_size": "8b", "dtype": "bf16", "scale": 3}
    content = {"configurations": [reference | {"measurements": measurements}]}
    return site.write("hand.json", json.dumps(content, indent=1)).name


def test_every_format_has_the_figures_and_the_worst_node(site):
    [configuration] = json.loads(site.call("report --json").out)["configurations"]
    means = {item["labels"]["node"]: item["mean"] for item in configuration["measurements"]}
    assert means == pytest.approx(USUAL)
    assert configuration["tokens_per_s"] is None and configuration["nodes"] == list(USUAL)
    assert "latency ms lower 2.2 2 3 n3" in " ".join(site.call("report").out.split())
    markdown = site.call("report --format markdown").out
    assert "| latency | ms | lower | 2.2 | 2 | 3 | n3 |" in markdown
    [row] = csv.DictReader(io.StringIO(site.call("report --format csv").out))
    assert (float(row["latency (ms) worst"]), row["latency (ms) worst on"]) == (3, "n3")
    assert "2 to 3 ms, worst on n3" in site.call("jobs show 2").out


@pytest.mark.parametrize(
    ("by_node", "outcome", "node", "ratio"),
    [
        (USUAL, "pass", None, 1),
        ({"n1": 1.0, "n2": 1.1, "n3": 1.5}, "pass", None, 2),
        # The mean over the nodes has improved.
        ({"n1": 1.0, "n2": 2.75, "n3": 1.0}, "fail", "n2", 0.8),
        # Nodes that the baseline never had are held against its median.
        ({"n7": 2.2, "n8": 2.2, "n9": 2.2}, "pass", None, 1),
        ({"n1": 2.0, "n2": 2.2, "n9": 2.75}, "fail", "n9", 0.8),
    ],
)
def test_each_node_is_judged_by_itself(site, by_node, outcome, node, ratio):
    latencies(site, by_node)
    verdict = verdict_of(site, 0 if outcome == "pass" else 3)
    assert (verdict["verdict"], verdict["ratio"]) == (outcome, pytest.approx(ratio))
    assert (verdict["metric"], verdict["unit"], verdict["better"]) == ("latency", "ms", "lower")
    assert len(verdict["metrics"]) == 3
    if node:
        assert verdict["labels"] == {"node": node} and f"latency on {node}" in verdict["reason"]


def test_every_failing_node_is_named(site):
    latencies(site, {"n1": 4.0, "n2": 2.2, "n3": 9.0})
    out = site.call("compare --baseline base.json --junit out.xml", code=3).out
    assert "latency on n3, latency on n1." in out
    assert "latency on n1" in ElementTree.parse(site.dir / "out.xml").find(".//system-out").text


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"by_node": USUAL | {"n2": None}}, "did not measure latency on n2"),
        ({"by_node": {"n1": 2.0, "n2": 2.2, "n9": None}}, "did not measure latency on n9"),
        ({"by_node": USUAL, "name": "renamed"}, "did not measure latency"),
        ({"by_node": USUAL, "unit": "us"}, "it is in us, and the baseline's is in ms"),
        ({"by_node": USUAL, "better": "higher"}, "the baseline says lower"),
    ],
)
def test_what_cannot_be_compared_does_not_pass(site, change, reason):
    latencies(site, **change)
    verdict = verdict_of(site, 3)
    assert verdict["verdict"] == "inconclusive" and reason in verdict["reason"]


@pytest.mark.parametrize("place", [{}, {"node": None}])
def test_an_earlier_run_does_not_hide_a_lost_device(install, place):
    site = install()

    def with_devices(count):
        def report(session):
            for device in range(count):
                session.measure("rate", 5, "GB/s", "higher", device=f"gpu{device}", **place)

        return report

    recorded_check(site, with_devices(2))
    site.call("report --output base.json")
    recorded_check(site, with_devices(2))
    verdict_of(site, 0)
    recorded_check(site, with_devices(1))
    assert verdict_of(site, 3)["reason"].endswith("gpu1")
    site.call("report --output base.json")  # that is how it is now
    recorded_check(site, with_devices(1))
    verdict_of(site, 0)


def test_what_only_the_first_node_measures_is_not_missed_on_the_others(install):
    site = install()
    latencies(site, {"n1": 2.0, "n2": None})
    site.call("report --output base.json")
    latencies(site, {"n3": 2.0, "n4": None})
    verdict_of(site, 0)


@pytest.mark.parametrize(
    ("before", "after", "outcome"), [(-0.1, [-0.1] * 3, "pass"), (1, [5, -4.9], "inconclusive")]
)
def test_negative_values(install, before, after, outcome):
    site = install()
    latencies(site, {"n1": before}, better="higher")
    site.call("report --output base.json")
    for value in after:
        latencies(site, {"n1": value}, better="higher")
    assert verdict_of(site, None)["verdict"] == outcome


def test_the_findings_of_a_run_that_then_fails_are_shown(site):
    def report(session):
        session.flag("gpu", "The GPU fell off.", part="device")
        session.fail("it hung")
        session.complete = lambda: None

    recorded_check(site, report)
    assert "fell off" in site.call("jobs show 4").out
    for line, code in (("report", 0), ("compare --baseline base.json", 3)):
        out = site.call(line, code=code).out
        assert "fell off" in out and "--exclude 'n[1-3]'" in out


def test_a_run_that_was_resumed_since_the_baseline_is_newer(site):
    run = recorded_check(site, lambda session: None)
    site.call("report --output base.json")
    assert "no run since" in verdict_of(site, 3)["reason"]
    run.save(job_id="9", earlier_job_ids=[run.record.job_id])
    end_run(run, "FAILED")
    assert "job 9" in verdict_of(site, 3)["reason"]


def test_a_measurement_with_no_reference_is_named(site):
    def report(session):
        session.measure("latency", USUAL[session.node], "ms", "lower")
        session.measure("rate", 5, "GB/s", "higher", node=None)
        session.measure("temperature", 60, "C", "lower", judged=False)

    recorded_check(site, report)
    assert verdict_of(site, 0)["not_judged"] == ["rate"]
    assert "(no baseline value): rate." in site.call("compare --baseline base.json").out


@pytest.mark.parametrize(
    ("references", "outcome"),
    [
        ([{"mean": 3}], "pass"),
        ([{"mean": 2.2}], "fail"),
        ([{"mean": 2.2}, {"mean": 3, "labels": {"node": "n3"}}], "pass"),
        ([{"mean": 3}, {"mean": 3, "labels": {"node": "n33"}}], "inconclusive"),
        ([{"mean": 3}, {"mean": 3, "name": "latncy"}], "inconclusive"),
    ],
)
def test_references_written_by_hand(site, references, outcome):
    baseline = hand_written(site, *({"name": "latency"} | item for item in references))
    assert verdict_of(site, None, baseline)["verdict"] == outcome


def test_a_reference_with_no_value_names_its_line(site):
    baseline = hand_written(site, {"name": "latency", "value": 3})
    error = site.call(f"compare --baseline {baseline}", code=1).err
    assert "hand.json:9: configurations.measurements.mean is missing" in error


def test_sizes_are_judged_apart_and_a_quoted_size_matches(install):
    site = install()

    def report(session):
        for size, rate in ((1024, 1.0), (2**20, 20.0)):
            session.measure("read", rate, "GB/s", "higher", bytes=size)

    recorded_check(site, report)
    baseline = hand_written(site, {"name": "read", "mean": 40, "labels": {"bytes": "1048576"}})
    verdict = verdict_of(site, 3, baseline)
    assert verdict["ratio"] == 0.5
    assert verdict["interval"] == pytest.approx([0.49, 0.51], abs=1e-3)
    assert verdict["reason"].startswith("read 1 MiB on n1") and len(verdict["not_judged"]) == 3


@pytest.mark.parametrize(("errors", "outcome"), [(0, "pass"), (1, "fail")])
def test_a_count_of_zero_must_not_rise(install, errors, outcome):
    site = install()
    latencies(site, {"n1": 0, "n2": 0}, unit="errors", name="ecc")
    assert "n2" not in site.call("report").out  # of equals, none is the worst
    site.call("report --output base.json")
    latencies(site, {"n1": 0, "n2": errors}, unit="errors", name="ecc")
    assert verdict_of(site, None)["verdict"] == outcome


@pytest.mark.parametrize(
    ("details", "code", "excluded"),
    [({}, 3, True), ({"part": "storage"}, 3, False), ({"severity": "warn"}, 0, False)],
)
def test_findings(site, details, code, excluded):
    def report(session):
        session.measure("latency", USUAL[session.node], "ms", "lower")
        if session.node == "n2":
            figures = {"measured": 91, "expected": 85, "unit": "C"}
            session.flag("heat", "Too hot.", action="Check the fans.", **figures, **details)

    recorded_check(site, report)
    for out in (site.call("report").out, site.call("compare --baseline base.json", code=code).out):
        assert "Too hot (heat on n2; 91 C, expected 85; job 4). Check the fans." in out
        assert ("--exclude n2" in out) == excluded
    assert ("fault: heat" if code else "warning: heat") in site.call("jobs").out


def test_a_failing_finding_fails_without_a_reference(site):
    latencies(site, USUAL)
    recorded_check(site, lambda session: session.flag("heat", "Too hot."), nodes=["n1"])
    verdicts = json.loads(site.call("compare --baseline base.json --json", code=3).out)
    assert [(item["scale"], item["verdict"]) for item in verdicts] == [(3, "pass"), (1, "fail")]


@pytest.mark.parametrize(
    ("report", "message"),
    [
        (lambda session: session.measure("a", float("nan"), "ms", "lower"), "must be finite"),
        (lambda session: session.measure("a", 1, "ms", "less"), "must be higher or lower"),
        (lambda session: session.flag("a", "b", severity="error"), "must be fail or warn"),
        (lambda session: session.flag("a", "b", part="gpu"), "must be device or host"),
    ],
)
def test_a_bad_report_is_refused(install, report, message):
    with pytest.raises(UserError, match=message):
        recorded_check(install(), report)


def test_users_text_in_a_measurement_is_no_formula(install):
    site = install()
    latencies(site, {"=n1": 1.0}, name="=cmd()")
    header, row = csv.reader(io.StringIO(site.call("report --format csv").out))
    assert (header[-1], row[-1]) == ("'=cmd() (ms) worst on", "'=n1")


def node_checks(busbw, **more):
    sizes = [{"bytes": 1024, "busbw_gb_per_s": busbw / 100}]
    sizes.append({"bytes": 2**30, "busbw_gb_per_s": busbw})
    pairs = [{"nodes": ["node0", "node1"], "gb_per_s": 20.0}]
    checks = {"matmul_tflops": [700.0] * 8, "all_reduce": sizes, "pairs": pairs}
    return {"node_checks": checks | {"slow_nodes": [], "slow_links": []} | more}


@pytest.mark.parametrize(("busbw", "code"), [(400.0, 0), (200.0, 3)])
def test_the_node_benchmarks_bus_bandwidth_is_judged(install, busbw, code):
    site = install()
    recorded_run(site, 60_000, end=node_checks(400.0))
    site.call("report --output base.json")
    recorded_run(site, 60_000, end=node_checks(busbw))
    metrics = {item["metric"]: item["ratio"] for item in verdict_of(site, code)["metrics"]}
    assert metrics == {"tokens_per_s": 1, "busbw_gb_per_s": busbw / 400}


def test_the_node_benchmarks_figures_reach_the_report(install):
    site = install()
    end = node_checks(400.0, slow_nodes=["node1"], slow_links=[["node0", "node2"]])
    recorded_run(site, 60_000, end=end)
    [entry] = json.loads(site.call("report --json").out)["configurations"]
    assert [finding["nodes"] for finding in entry["findings"]] == [["node1"], ["node0", "node2"]]
    assert entry["busbw_gb_per_s"]["mean"] == 400
    assert (len(entry["measurements"]), len(entry["findings"])) == (8 + 2 + 1, 2)
    out = " ".join(site.call("report").out.split())
    assert "all_reduce 1 GiB GB/s higher 400" in out
    assert "Slow link: node0 - node2" in out and "--exclude node1" in out


@pytest.mark.parametrize("content", [{"read_gb_per_s": 3}, {"all_reduce": [1]}, [1], "text"])
def test_other_things_under_node_checks_harm_nothing(install, content):
    site = install()
    recorded_run(site, 60_000, end={"node_checks": content})
    assert site.job(1)["result"]["measurements"] == []
    assert "60,000" in site.call("report").out and "60,000" in site.call("jobs show 1").out
