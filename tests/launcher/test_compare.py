"""The gate."""

import json
from xml.etree import ElementTree

import pytest

from support.recipes import recorded_run

USUAL = [60_000, 60_300, 59_700]


@pytest.fixture
def site(install):
    made = install()
    for rate in USUAL:
        recorded_run(made, rate)
    made.call("report --format json --output base.json")
    return made


def verdicts(site, code, more="", baseline="base.json"):
    return json.loads(site.call(f"compare --baseline {baseline} --json {more}", code=code).out)


def test_a_baselines_own_runs_neither_pass_nor_fail_however_noisy(install):
    site = install()
    for rate in (60_000, 30_000):
        recorded_run(site, rate)
    recorded_run(site, 1, state="FAILED")
    site.call("report --output base.json")
    [verdict] = verdicts(site, 3)
    assert (verdict["verdict"], verdict["ratio"]) == ("inconclusive", None)


@pytest.mark.parametrize(
    ("rates", "expected", "code"),
    [
        (USUAL, "pass", 0),
        ([60_000], "pass", 0),
        ([40_000], "fail", 3),
        ([55_000, 55_100, 54_900], "fail", 3),
        ([56_000, 62_000, 59_000], "inconclusive", 3),
    ],
)
def test_new_runs_are_judged_without_the_baselines_own(site, rates, expected, code):
    for rate in rates:
        recorded_run(site, rate)
    [verdict] = verdicts(site, code, "--junit out.xml")
    assert verdict["verdict"] == expected
    assert verdict["ratio"] == pytest.approx(sum(rates) / len(rates) / 60_000)
    assert verdict["interval"][0] < verdict["ratio"] < verdict["interval"][1]
    assert (verdict["repeats_needed"] or 0) > 3 or expected != "inconclusive"
    suite = ElementTree.parse(site.dir / "out.xml").getroot()
    assert int(suite.get("failures")) + int(suite.get("errors")) == (code == 3)


def test_the_threshold(site):
    recorded_run(site, 50_000)
    assert verdicts(site, 0, "--threshold 0.8")[0]["verdict"] == "pass"


def test_a_missing_or_failed_configuration_fails(site, install):
    assert "missing" in verdicts(install("empty"), 3, baseline=site.dir / "base.json")[0]["reason"]
    recorded_run(site, 60_000)
    recorded_run(site, 60_000, state="NODE_FAIL")
    [verdict] = verdicts(site, 3)
    assert verdict["verdict"] == "fail" and "1 run(s) failed" in verdict["reason"]


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"params": {"seq_len": 10}}, "seq_len: 1000 -> 10"),
        ({"start": {"stand_ins": ["random weights"]}}, "stand_ins"),
        ({"start": {"flops_convention": "6W+A/2"}}, "flops_convention"),
    ],
)
def test_unlike_work_is_not_compared(site, change, told):
    recorded_run(site, 90_000, **change)
    [verdict] = verdicts(site, 3)
    assert (verdict["verdict"], verdict["ratio"]) == ("inconclusive", None) and told in verdict[
        "reason"
    ]


def test_what_changed_is_shown(site):
    variables = {"NCCL_ALGO": "Ring"}
    recorded_run(
        site,
        60_000,
        env=variables,
        start={"versions": {"driver": "590.2"}, "environment": variables},
    )
    assert verdicts(site, 0)[0]["changes"] == ["NCCL_ALGO: unset -> Ring", "driver: 580.1 -> 590.2"]


@pytest.mark.parametrize(
    ("value", "code"),
    [
        ({"tokens_per_s": 59_000}, 0),
        ({"tflops_per_device": 450}, 3),
        ({"step_time_s": {"mean": 0.5}}, 3),
    ],
)
def test_a_reference_written_by_hand(site, value, code):
    reference = {"workload": "pretrain_x", "model_size": "8B", "dtype": "bf16", "scale": 8, **value}
    site.write("hand.json", json.dumps({"configurations": [reference]}).encode("utf-8-sig"))
    assert verdicts(site, code, baseline="hand.json")[0]["metric"] in value


def test_a_mean_edited_by_hand_counts_against_the_same_runs(site):
    content = json.loads((site.dir / "base.json").read_text())
    content["configurations"][0]["tokens_per_s"]["mean"] *= 1.5
    site.write("base.json", json.dumps(content))
    assert verdicts(site, 3)[0]["verdict"] == "fail"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"configurations": [,]}', "bad.json:2: not valid JSON"),
        (
            '{"configurations": [\n{"workload": "a", "model_size": "b", "dtype": "c",\n"scale": '
            "0}]}",
            "bad.json:3: configurations.scale",
        ),
        ('{"configurations": []}', "is empty"),
        ('{"schema_version": 2}', "later llmb-run"),
    ],
)
def test_a_bad_baseline(site, text, message):
    site.write("bad.json", text)
    assert message in site.call("compare --baseline bad.json", code=1).err
