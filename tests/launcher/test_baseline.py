"""Every value in a baseline is judged or refused, and every verdict has an honest interval."""

import json
import runpy
import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest

from llmb_run.gate import baseline_reader, matching
from llmb_run.gate.compare import GateSettings, compare
from llmb_run.report.build import report_of
from llmb_run.report.filters import Filter
from llmb_run.report.selection import RunSelection
from llmb_run.runs.store import Records
from support import ROOT
from support.recipes import recorded_run

IDENTITY = {"workload": "pretrain_x", "model_size": "8b", "dtype": "bf16", "scale": 8}
PARAMS = {"seq_len": 1000, "strategy": "fsdp2", "compile": True, "checkpoint_interval": 5}
# Each is better than a run at 60,000 tokens/s reaches.
TOO_GOOD = {
    "tokens_per_s": 90_000,
    "tflops_per_device": 600,
    "samples_per_s": 90,
    "step_time_s": 0.5,
    "mfu": 0.6,
    "peak_memory_gb": 20,
}


@pytest.fixture
def site(install):
    made = install()
    recorded_run(
        made,
        60_000,
        params=PARAMS,
        incidental_params=["checkpoint_interval"],
        env={"DEPTH": "4"},
        resources={"cpus_per_node": 8},
    )
    return made


def by_hand(site, code, **values):
    entry = IDENTITY | {"tokens_per_s": 60_000} | values
    site.write("hand.json", json.dumps({"configurations": [entry]}, indent=1))
    return site.call("compare --baseline hand.json --json", code=code)


@pytest.mark.parametrize("metric", [*TOO_GOOD, "busbw_gb_per_s"])
def test_each_value_written_by_hand_is_judged(site, metric):
    [verdict] = json.loads(by_hand(site, 3, **{metric: TOO_GOOD.get(metric, 400)}).out)
    outcome = "fail" if metric in TOO_GOOD else "inconclusive"
    assert (verdict["metric"], verdict["verdict"]) == (metric, outcome)


def test_case_and_quotes_do_not_matter(site):
    entry = {
        "Workload": "Pretrain_X",
        "model_size": "8B",
        "DTYPE": "BF16",
        "scale": "8",
        "gpu_type": "H100",
        "params": {"SEQ_LEN": "1e3", "strategy": "FSDP2", "compile": "True"},
        "overrides": {"checkpoint_interval": "5", "cpus_per_node": "8"},
        "env": {"DEPTH": 4},
        "Comment": "from the contract",
        "MFU": "0.38",
        "tokens_per_s": {"Mean": "60000"},
    }
    site.write("hand.json", json.dumps({"Configurations": [entry]}))
    [verdict] = json.loads(site.call("compare --baseline hand.json --json").out)
    assert [item["metric"] for item in verdict["metrics"]] == ["tokens_per_s", "mfu"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            {"busbw_gbps": 400},
            ":9: unknown key 'busbw_gbps'. Did you mean 'busbw_gb_per_s'",
        ),
        ({"seq_len": 8192}, "unknown key 'seq_len'. Put it in `params`."),
        ({"parameters": {"seq_len": 8192}}, "Did you mean 'params'?"),
        ({"tokens_per_s": {"mean": 1, "stddev": 2}}, "Did you mean 'stdev'?"),
        ({"tokens_per_s": {"mean": 1, "ci95": [0, 2]}}, "Give `stdev` and `n`"),
        ({"tokens_per_s": True}, "must be a number"),
        ({"tokens_per_s": None}, "has no value"),
        ({"Tokens_Per_S": 90_000}, "same key twice"),
        ({"mfu": 40}, "such as 0.4 for 40%"),
        ({"scaling_efficiency": 0.9}, "is not judged"),
        ({"nodes": ["n1"]}, "only valid in a generated report"),
        ({"slow_nodes": []}, "unknown key 'slow_nodes'"),
        ({"measurements": [{"name": "a", "mean": 1, "node": "n1"}]}, "Put it in `labels`."),
    ],
)
def test_a_value_that_cannot_be_judged_is_an_error(site, values, message):
    assert message in by_hand(site, 1, **values).err


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"params": {"seq_length": 1000}}, "Did you mean 'seq_len'?"),
        ({"overrides": {"seq_len": 8192}}, "seq_len: 8192 -> 1000"),
        ({"resources": {"cpus_per_node": 4}}, "cpus_per_node: 4 -> 8"),
        ({"env": {"DEPTH": 5}}, "5 -> 4"),
        ({"gpu_type": "b200"}, "gpu_type: b200 -> h100"),
    ],
)
def test_each_condition_written_by_hand_is_checked(site, values, reason):
    [verdict] = json.loads(by_hand(site, 3, **values).out)
    assert verdict["verdict"] == "inconclusive" and reason in verdict["reason"]


def raise_the_bar(metric, entry):
    entry[metric]["mean"] = TOO_GOOD[metric]


def edited(site, edit, is_released=False):
    content = json.loads(site.call("report --json").out)
    [entry] = content["configurations"]
    if is_released:
        del entry["checksums"]
    edit(entry)
    site.write("base.json", json.dumps(content))
    return site.call("compare --baseline base.json --json", code=None)


@pytest.mark.parametrize(("run_count", "is_released"), [(1, False), (1, True), (3, True)])
def test_each_edit_of_a_report_is_judged(install, run_count, is_released):
    site = install()
    for number in range(run_count):
        recorded_run(site, 60_000 + number)
    [unedited] = json.loads(edited(site, lambda entry: None, is_released).out)
    assert unedited["verdict"] == "inconclusive"
    for metric in TOO_GOOD:
        if (metric, run_count, is_released) == ("peak_memory_gb", 1, True):
            continue  # nothing shows that edit
        [verdict] = json.loads(edited(site, partial(raise_the_bar, metric), is_released).out)
        assert (verdict["metric"], verdict["verdict"]) == (metric, "fail")


def test_edits_of_what_a_report_does_not_judge(install):
    site = install()
    recorded_run(site, 60_000, end={"node_checks": {"matmul_tflops": [700.0] * 8}})
    for edit, outcome in (
        (lambda entry: entry["measurements"].pop(), "inconclusive"),
        (lambda entry: entry["measurements"][3].update(mean=900), "fail"),
        (lambda entry: entry["measurements"].append({"name": "MatMul", "mean": 900}), "fail"),
    ):
        assert json.loads(edited(site, edit).out)[0]["verdict"] == outcome
    assert edited(site, lambda entry: entry.update(scaling_efficiency=1.5)).code == 1
    assert edited(site, lambda entry: entry.update(tokens_per_sec=90_000)).code == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"configurations": [], "configurations": []}', "the key 'configurations' twice"),
        ('{"configurations": [], "threshold": 0.99}', "Use `compare --threshold`."),
        ("[" * 100_000, "nested more than 40 levels deep"),
        ('{"configurations": ' + "[" * 50 + "]" * 50 + "}", "nested more than 40 levels deep"),
        ("[" + "1," * 400_000 + "1]", "has more than 300,000 values"),
        (" " * 2**20 + "{}", "larger than 1 MB"),
    ],
    ids=["repeat", "threshold", "bottomless", "deep", "many", "large"],
)
def test_a_baseline_beyond_the_limits_is_refused(site, monkeypatch, text, message):
    monkeypatch.setattr(baseline_reader, "_MAX_MEGABYTES", 1)
    monkeypatch.setattr(baseline_reader, "_MAX_VALUES", 300_000)
    site.write("bad.json", text)
    assert message in site.call("compare --baseline bad.json", code=1).err


@pytest.mark.parametrize(("before", "after"), [(1, 1), (3, 3), (3, 1)])
def test_no_interval_has_zero_width(install, before, after):
    site = install()
    for _ in range(before):
        recorded_run(site, 60_000, jitter=0)
    site.call("report --output base.json")
    for _ in range(after):
        recorded_run(site, 60_000, jitter=0)
    [verdict] = json.loads(site.call("compare --baseline base.json --json").out)
    assert verdict["interval"][0] < 0.999 and verdict["interval"][1] > 1.001


def test_single_runs_just_under_the_threshold_are_inconclusive(install):
    def checks(busbw):
        return {"node_checks": {"all_reduce": [{"bytes": 2**30, "busbw_gb_per_s": busbw}]}}

    site = install()
    recorded_run(site, 60_000, jitter=0, end=checks(400))
    site.call("report --output base.json")
    recorded_run(site, 60_000, jitter=0, end=checks(379))
    [verdict] = json.loads(site.call("compare --baseline base.json --json", code=3).out)
    assert (verdict["metric"], verdict["verdict"]) == ("busbw_gb_per_s", "inconclusive")


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "benchmarks"), *sys.path])
    monkeypatch.setitem(sys.modules, "measure", sys)  # it would change this process's variables
    return runpy.run_path(ROOT / "benchmarks/gate.py")


@pytest.mark.slow
@pytest.mark.parametrize("nights", [0, 10])
def test_single_runs_with_2_percent_noise_are_seldom_misjudged(simulation, nights):
    slow = simulation["outcome_shares"](0.9, 0.02, 1, nights, 400)
    healthy = simulation["outcome_shares"](1.0, 0.02, 1, nights, 400)
    assert slow["pass"] <= 0.05 and healthy["fail"] <= 0.05
    assert slow["fail"] > 0.7 and healthy["pass"] > 0.7


@pytest.mark.parametrize("swept", ["params", "env", "resources"])
def test_each_run_of_a_sweep_is_compared_with_one_reference(simulation, monkeypatch, swept):
    runs = []
    for night in (1, 2):
        for value in range(40):
            run = simulation["simulated_run"](night, value, 1000 * (value + 1))
            run.record = replace(run.record, **{swept: {"cpus_per_node": str(value)}})
            runs.append(run)
    compare_work = mock.Mock(wraps=matching.differences_in_work)
    monkeypatch.setattr(matching, "differences_in_work", compare_work)
    before = report_of(RunSelection(Records(runs[:40]), Filter()))
    comparison = compare(RunSelection(Records(runs), Filter()), before, GateSettings(), pytest.fail)
    assert comparison.passed and len({verdict.label for verdict in comparison.verdicts}) == 40
    assert compare_work.call_count == 40
