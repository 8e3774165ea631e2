"""`report A B C`: archives and bundles of several clusters."""

import csv
import io
import json
import statistics
import tarfile

import pytest
import zstandard
from scipy import stats

from llmb_run import api
from support.accepting import SETTINGS, AcceptingSlurm
from support.bridge_runs import TOKENS, bridge_run
from support.clusters import Simulation
from support.install import Install
from support.recipes import complete_runs, recorded_check, recorded_run
from support.releases import RELEASES, members_of
from support.simulated_slurm import SimulatedSlurm

HOSTILE = "=1+1|<script>document.title='run'</script>*x*\x1b[2J"
COST = "cost_per_million_tokens"


@pytest.fixture
def laptop(tmp_path):
    """A folder with no install."""
    site = Install(tmp_path / "laptop")
    site.config.unlink()
    return site


@pytest.fixture
def archive(install, laptop):
    def make(file, *rates, name=None, more=None, **record):
        site = install(file)
        settings = {"cluster_info": {"cluster_name": name}}
        for rate in rates:
            recorded_run(site, rate, settings=settings, **record)
        if more:
            more(site)
        site.call(f"archive -o {laptop.dir / file}.tar.zst")

    return make


def compared(laptop, files, flags=""):
    names = " ".join(f"{file}.tar.zst" for file in files)
    return json.loads(laptop.call(f"report {names} --json {flags}").out)


def values(report, name="tokens_per_s"):
    [figure] = [item for item in report["figures"] if item["name"] == name]
    return figure["values"]


def test_figures_intervals_ratios_costs_and_facts(archive, laptop):
    rates = [60_000, 61_000, 59_500], [90_000, 93_000, 91_000, 92_000]
    newer = {"device_name": "NVIDIA B200", "versions": {"driver": "590.2"}}
    archive("a", *rates[0], name="orion")
    archive("b", *rates[1], name="lyra", gpu_type="b200", start=newer, env={"NCCL_ALGO": "Tree"})
    archive("c", 30_000)
    report = compared(laptop, "abc", "--price 2.5,5 --price 1")
    assert [item["name"] for item in report["clusters"]] == ["orion", "lyra", "c"]
    first, second, third = values(report)
    means = list(map(statistics.mean, rates))
    assert first["ci95"] == pytest.approx(stats.t.interval(0.95, 2, means[0], stats.sem(rates[0])))
    assert (first["ratio"], second["ratio_to"]) == (None, "orion")
    assert second["ratio"] == pytest.approx(means[1] / means[0])
    assert second["ratio_ci95"][0] < second["ratio"] < second["ratio_ci95"][1] < 1.6
    assert second["other_settings"] == ["NCCL_ALGO Tree, not unset"]
    assert (third["ci95"], third["ratio_ci95"], third["runs"]) == (None, None, 1)
    costs = values(report, COST)
    # Eight devices at 1 an hour process 108 million tokens in that hour.
    assert costs[2]["value"] == pytest.approx(8 / 108)
    assert costs[1]["ratio"] == pytest.approx(2 * means[0] / means[1])
    assert costs[0]["ci95"][0] == pytest.approx(20e6 / 3600 / first["ci95"][1])
    assert report["differing_facts"] == ["gpu_type", "device", "driver"]
    text = laptop.call("report a.tar.zst b.tar.zst c.tar.zst").out
    assert "30,000 (1 run)" in text and "One run has no interval" in text and "Cost" not in text


@pytest.mark.parametrize(
    ("other", "why"),
    [
        ({"params": {"seq_len": 2000}}, "unlike a: seq_len 2000, not 1000"),
        ({"params": {"seq_len": 1000, "batch_size": 4}}, "unlike a: batch_size 4, not 1"),
        ({"params": {"seq_len": 1000, "x": 1}, "overrides": {"x": 1}}, "x 1, not unset"),
        ({"proxy": True}, "proxy True, not False"),
        ({"start": {"stand_ins": ["a tiny model"]}}, "stand_ins a tiny model, not none"),
        ({"start": {"flops_convention": "6N"}}, "flops_convention 6N"),
        ({"launcher_type": "sbatch"}, "trainer outside recipe, not bundled"),
        ({"dtype": "fp8"}, "its nearest run differs: dtype fp8, not bf16"),
        ({"scale": 16}, "its nearest run differs: scale 16, not 8"),
        ({"model_size": "70b"}, "its nearest run differs: model_size 70b, not 8b"),
        ({"workload": "pretrain_y"}, "it has no run of this"),
        ({"state": "FAILED"}, "no valid result from job 1"),
    ],
)
def test_unlike_work_is_shown_and_gets_no_ratio(archive, laptop, other, why):
    archive("a", 60_000)
    archive("b", 90_000, **other)
    report = compared(laptop, "ab", "--price 1,1")
    every = [value for figure in report["figures"] for value in figure["values"]]
    assert {value["ratio"] for value in every} == {None}
    assert why in report["figures"][0]["values"][1]["why_no_ratio"]
    text = laptop.call("report a.tar.zst b.tar.zst").out
    assert why in text and ("no end record" if "state" in other else "90,000") in text


def test_each_configuration_finds_its_like(archive, laptop):
    longer = {"params": {"seq_len": 2000}}
    archive("a", 60_000)
    archive("b", 40_000, **longer)
    archive("c", 50_000, **longer, more=lambda site: recorded_run(site, 66_000))
    archive("d", 20_000, **longer)
    found = {
        (value["cluster"], value["value"] // 100 * 100): (value["ratio"], value["ratio_to"])
        for figure in compared(laptop, "abcd")["figures"]
        for value in figure["values"]
        if figure["name"] == "tokens_per_s" and value["ratio"]
    }
    assert sorted((name, to, round(ratio, 3)) for (name, _), (ratio, to) in found.items()) == [
        ("c", "a", 1.1),
        ("c", "b", 1.25),
        ("d", "b", 0.5),
    ]


@pytest.mark.slow
def test_a_layout_that_the_planner_chose_is_the_same_work(install, laptop):
    cases = {"a": ("h100", ""), "b": ("b200", ""), "c": ("h100", "--set tp=8 --set pp=8")}
    for file, (gpu, flags) in cases.items():
        site = install(file, **SETTINGS | {"gpu_type": gpu})
        with SimulatedSlurm().installed():
            layout = flags or "--set layout=auto"
            site.call(f"submit -w pretrain_llama3.1_70b -d bf16 --scale 64 {layout} --force")
            complete_runs(site)
            site.call(f"archive -o {laptop.dir / file}.tar.zst")
    _, chosen, by_hand = values(compared(laptop, "abc"))
    assert chosen["ratio"] == 1 and chosen["other_settings"]
    assert by_hand["ratio"] is None and "pp 8" in by_hand["why_no_ratio"]


def test_measurements_pair_by_what_was_measured_and_not_where(archive, laptop):
    def check(nodes, rates, size, path):
        def report(session):
            rate = rates[nodes.index(session.node)]
            session.measure("output", rate, "tokens/s/device", "higher")
            session.measure("read", 2, "GB/s", "higher", path=path)
            session.measure("copy", 5, "GB/s", "higher", bytes=size)
            session.measure("errors", 0, "count", "lower")

        return lambda site: recorded_check(site, report, nodes, main_metric="output")

    archive("a", more=check(("n1", "n2", "n3"), (100, 110, 50), 2**20, "/lustre"))
    archive("b", more=check(("x1", "x2", "x3"), (200, 200, 200), 2**30, "/weka"))
    report = compared(laptop, "ab", "--price 3.6,3.6")
    first, second = values(report, "output")
    assert (first["value"], first["worst"], second["ratio"]) == (100, 50, 2)
    assert [item["value"] for item in values(report, COST)] == pytest.approx([3000 / 260, 5])
    assert values(report, "read")[1]["ratio"] == 1
    assert [item["value"] for item in values(report, "copy 1 MiB")] == [5, None]
    assert [item["value"] for item in values(report, "copy 1 GiB")] == [None, 5]
    assert values(report, "errors")[1]["why_no_ratio"] == "a value is zero or negative"


def test_a_recipe_is_compared_by_what_its_log_says(archive, laptop):
    other_layout = {"gpu_type": "gb200", "summary": {"micro_batch_size": 4}}
    archive("a", more=bridge_run)
    archive("b", more=lambda site: bridge_run(site, 0.9, **other_layout))
    archive("c", more=lambda site: bridge_run(site, batch=1024))
    archive("d", more=lambda site: bridge_run(site, flops=0.5, summary=None))
    report = compared(laptop, "abcd", "--price 1,1,1,1")
    _, like, larger, smaller = values(report, "tflops_per_device")
    assert like["ratio"] == pytest.approx(0.9)
    assert like["other_settings"] == ["micro_batch_size 4, not 8"]
    assert "global_batch_size 1024, not 512" in larger["why_no_ratio"]
    assert "50% of the FLOPs" in smaller["why_no_ratio"]
    assert values(report, COST)[0]["value"] == pytest.approx(1e6 / 3600 / TOKENS, rel=1e-4)
    assert "count no tokens" in report["clusters"][3]["warnings"][0]


@pytest.mark.slow
def test_bundles_and_an_archive_together(install, archive, laptop):
    slow = Simulation(leaves=1, each=3)
    slow.slow = {"matmul": 0.5}
    for file, cluster, flags in (
        ("b", Simulation(leaves=1, each=3), "--level quick"),
        ("c", slow, "--level quick"),
        ("d", Simulation(leaves=1, each=3), "--level smoke"),
        ("e", Simulation(leaves=1, each=3), "--level quick --set iterations=2"),
    ):
        site = install(file, **SETTINGS, cluster_name=f"site-{file}")
        AcceptingSlurm(cluster).accept(site, f"{flags} --bundle {laptop.dir / file}.tar.zst")
    archive("a", 60_000)
    report = compared(laptop, "abcde")
    verdicts = [item["acceptance"] and item["acceptance"]["verdict"] for item in report["clusters"]]
    assert verdicts == [None, "pass", "fail", "pass", "pass"]
    none, first, half, smoke, weakened = values(report, "Matmul")
    assert none["why_no_ratio"] == "its file is not a bundle" and first["worst"] < first["value"]
    assert (half["ratio"], half["ratio_to"]) == (pytest.approx(0.5, rel=0.02), "site-b")
    assert smoke["ratio"] is None and "level smoke" in smoke["why_no_ratio"]
    assert weakened["ratio"] is None and "iterations 2" in weakened["why_no_ratio"]
    assert values(report, "Link latency")[2]["ratio"] == pytest.approx(1, rel=0.1)
    assert "an acceptance has failed" in laptop.call("report b.tar.zst c.tar.zst --format html").out


@pytest.mark.slow
def test_an_acceptances_training_is_priced_and_its_burn_in_needs_the_same_length(install, laptop):
    for file, duration in (("a", "1h"), ("b", "2h")):
        flags = f"--duration {duration} --bundle {laptop.dir / file}.tar.zst"
        AcceptingSlurm(Simulation(leaves=1, each=3)).accept(install(file, **SETTINGS), flags)
    report = compared(laptop, "ab", "--price 1,2")
    rate = values(report, "Training on one node")[0]["value"]
    first, second = values(report, COST)
    assert (first["value"], second["ratio"]) == pytest.approx((1e6 / 3600 / rate, 2))
    unlike = [item for item in report["figures"] if not item["values"][1]["ratio"]]
    assert unlike and all("urn-in" in item["name"] for item in unlike)
    assert "burn_in_s 7200" in unlike[0]["values"][1]["why_no_ratio"]


@pytest.mark.slow
def test_the_archives_of_earlier_releases(laptop):
    for release in RELEASES:
        members = members_of(release, "runs")
        [content] = [content for item, content in members if item.name == "runs.tar.zst"]
        (laptop.dir / f"{release}.tar.zst").write_bytes(content)
    report = compared(laptop, RELEASES)
    rates = [item["values"][1] for item in report["figures"] if item["name"] == "tokens_per_s"]
    assert len(rates) == 2 and all(value["ratio"] for value in rates)


def test_names_are_told_apart_and_stay_text(archive, laptop):
    archive("a", 60_000, name=HOSTILE, env={"X": HOSTILE})
    archive("b", 60_000, name=HOSTILE, start={"versions": {HOSTILE: HOSTILE}})
    archive("c", 60_000, name="c", tag="accept-20260101T000000-abcd")
    names = [item["name"] for item in compared(laptop, "ab")["clusters"]]
    assert names == [f"{HOSTILE} (a)", f"{HOSTILE} (b)"]
    twice = compared(laptop, "cc")["clusters"]
    assert [item["name"] for item in twice] == ["c (c) #1", "c (c) #2"]
    assert "same runs" in compared(laptop, "aa")["clusters"][1]["warnings"][0]
    line = "report a.tar.zst b.tar.zst a.tar.zst --format"
    assert "<script>" not in laptop.call(f"{line} html").out
    assert "<script" not in laptop.call(f"{line} markdown").out.replace("\\<", "")
    assert "\x1b" not in laptop.call(f"{line} table").out
    rows = list(csv.DictReader(io.StringIO(laptop.call(f"{line} csv").out)))
    assert rows[1]["ratio"] and not [
        cell for row in rows for cell in row.values() if cell[:1] == "="
    ]


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("a.tar.zst a.tar.zst --price 1", "1 price(s) for 2 files"),
        ("a.tar.zst a.tar.zst --price 1,nan", "above 0"),
        ("a.tar.zst a.tar.zst --price 1,$2", "takes numbers"),
        ("a.tar.zst --price 1", "two or more"),
        ("a.tar.zst a.tar.zst --baseline a.tar.zst", "judge one cluster"),
        ("a.tar.zst a.tar.zst -o out.prom", "one cluster"),
        ("a.tar.zst missing.tar.zst", "Cannot read missing.tar.zst"),
        ("a.tar.zst base.json", "not an archive or a bundle"),
        ("a.tar.zst foreign.tar.zst", "jobs rebuild"),
    ],
)
def test_bad_input_is_explained(archive, laptop, line, error):
    archive("a", 60_000)
    foreign = laptop.dir / "foreign.tar.zst"
    with zstandard.open(foreign, "wb") as file, tarfile.open(fileobj=file, mode="w|") as tar:
        tar.addfile(tarfile.TarInfo("root/pretrain_x/experiments/x/x_1/x/log-x.out"))
    assert error in laptop.call(f"report {line}", code=1).err


def test_the_python_interface(archive, laptop):
    archive("a", 60_000, more=lambda site: recorded_run(site, 1, dtype="fp8"))
    archive("b", 30_000, more=lambda site: (recorded_run(site, 1).dir / "run.json").write_text("{"))
    files = [laptop.dir / "a.tar.zst", str(laptop.dir / "b.tar.zst")]
    report = api.side_by_side(files, prices=[2, 1], output=laptop.dir / "out.md", dtype="bf16")
    ratios = {figure.name: figure.values[1].ratio for figure in report.figures}
    assert (ratios["tokens_per_s"], ratios[COST]) == pytest.approx((0.5, 1))
    assert "run.json is damaged" in report.clusters[1].left_out[0]
    assert "| 0.500 |" in (laptop.dir / "out.md").read_text()
    with pytest.raises(api.UserError, match="at least two"):
        api.side_by_side(files[:1])
