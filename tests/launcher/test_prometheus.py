"""The file for Prometheus over many nights, good and bad, and the example's rules."""

import json
import os
import re
import shutil
import subprocess
import time

import pytest

from llmb_run.accept.attempt import Acceptor
from llmb_run.config.cluster.model import read_cluster
from llmb_run.contract.errors import ignore
from llmb_run.jobs import tracking
from llmb_run.jobs.run_batch import Listener
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import Status
from llmb_run.runs.store import Store
from llmb_run.schedulers.base import Unavailable
from llmb_run.watch.triage import NodesToTest
from support import ROOT
from support.accepting import SETTINGS, AcceptingSlurm
from support.clusters import faulty
from support.prometheus import EXAMPLES, Metrics
from support.recipes import new_run, recorded_check, recorded_run

DAY_S = 86_400
SLOW_NODE1 = [1, 1, 1, 1, 1, 0.5, 1, 1]
FIGURES = ("tokens_per_second", "mfu_ratio", "baseline_ratio", "node_speed_ratio")


@pytest.fixture(autouse=True)
def no_scheduler(monkeypatch):
    """Runs keep their stored state, and those with none are queued."""

    def refresh(runs, *arguments, **options):
        for run in runs:
            if not run.status.ended:
                run.status = Status("PENDING", run.record.job_id)
        return []

    monkeypatch.setattr(tracking, "refresh", refresh)


def when(days_ago):
    return {"submitted_at": time.time() - days_ago * DAY_S, "batch": f"night{days_ago}"}


def night(site, days_ago, *rates, **settings):
    return [recorded_run(site, rate, **when(days_ago), **settings) for rate in rates]


def exported(site, more=""):
    return Metrics(site.call(f"report --format prometheus {more}").out)


@pytest.fixture
def site(install):
    made = install()
    night(made, 9, 60_000)
    made.call("report -o base.json")
    night(made, 1.5, 60_000)
    return made


def test_the_figures_are_the_latest_batchs_under_the_same_labels(site):
    before = exported(site, "--baseline base.json")
    assert before.by("verdict", "verdict") == {"pass": 1}
    runs = night(site, 0.5, 29_000, 31_000, 30_000)
    after = exported(site, "--baseline base.json")
    assert after.series == before.series
    assert after.value("tokens_per_second") == pytest.approx(30_000)
    # 5e10 FLOPs a token, on 8 devices of 989 TFLOPS.
    assert after.value("device_flops_per_second") == pytest.approx(30_000 * 5e10 / 8)
    assert after.value("mfu_ratio") == pytest.approx(30_000 * 5e10 / 8 / 989e12)
    assert after.value("peak_memory_bytes") == 40e9
    assert after.value("baseline_ratio") == pytest.approx(0.5)
    assert after.by("verdict", "verdict") == {"fail": 1}
    assert after.by("state", "runs") == {"valid": 3}
    assert after.value("last_run_timestamp_seconds") == runs[-1].record.submitted_at


def plan_only(site):
    job = {"workload": "pretrain_x", "model_size": "8b", "dtype": "bf16", "scale": 8}
    job |= {"profile": False, "proxy": False, "env": {}, "overrides": {}, "slurm_extras": {}}
    Batch.create(Store(site.dir)).plan({"job": (job, 1)}, None)


def damage(name):
    return lambda site: (night(site, 0.5, 60_000)[0].dir / name).write_text("{")


BAD_NIGHTS = {
    "failed": ("failed", lambda site: night(site, 0.5, 60_000, state="FAILED")),
    "cancelled": ("cancelled", lambda site: night(site, 0.5, 60_000, state="CANCELLED")),
    "queued": ("unfinished", lambda site: new_run(site, 8, **when(0.5))),
    "refused": ("unsent", plan_only),
    "damaged record": ("unreadable", damage("run.json")),
    "damaged result": ("unreadable", damage("result.json")),
}


@pytest.mark.parametrize("kind", BAD_NIGHTS)
def test_a_bad_night_leaves_no_figure_until_a_good_one(site, kind):
    state, spoil = BAD_NIGHTS[kind]
    good = exported(site, "--baseline base.json")
    assert all(map(good.named, FIGURES))
    spoil(site)
    bad = exported(site, "--baseline base.json --max-age 2d")
    assert not any(map(bad.named, FIGURES))
    assert bad.value("runs", state=state) == 1
    assert bad.value("last_valid_run_timestamp_seconds") == good.value("last_run_timestamp_seconds")
    assert bad.value("unreadable_records") == (state == "unreadable")
    assert bad.series < good.series
    night(site, 0, 61_000)
    repaired = exported(site)
    assert repaired.value("tokens_per_second") == pytest.approx(61_000)
    assert repaired.by("state", "runs") == {"valid": 1}


def test_a_missed_night_and_a_night_that_partly_failed(site):
    missed = exported(site, "--baseline base.json --max-age 24h")
    assert not any(map(missed.named, FIGURES))
    assert missed.by("verdict", "verdict") == {"fail": 1}
    age_s = time.time() - missed.value("last_run_timestamp_seconds")
    assert age_s == pytest.approx(1.5 * DAY_S, abs=300)
    night(site, 0.5, 59_000)
    night(site, 0.5, 60_000, state="FAILED")
    partly = exported(site, "--max-age 24h")
    assert partly.by("state", "runs") == {"valid": 1, "failed": 1}
    assert partly.value("tokens_per_second") == pytest.approx(59_000)


def test_labels_do_not_depend_on_what_else_has_run(site):
    before = exported(site, "--baseline base.json")
    night(site, 1, 50_000, resources={"nodes": 2})  # the first with resources on record
    night(site, 0.9, 40_000, resources={"nodes": 2, "partition": "b"})
    night(site, 0.8, 30_000, proxy=True)
    night(site, 0.7, 20_000, env={"A": "1", "B": "2"})
    night(site, 0.6, 10_000, env={"A": "1 B=2"})
    # The same work in other words, as `submit --baseline` asks for it after a default has changed.
    night(site, 0.5, 55_000, overrides={"seq_len": 1000}, resources={"nodes": 2})
    after = exported(site, "--baseline base.json")
    assert before.series < after.series
    rates = {"": 55e3, "--partition=b": 40e3, "--proxy": 30e3, "A=1 B=2": 20e3, "'A=1 B=2'": 10e3}
    assert after.by("settings", "tokens_per_second") == pytest.approx(rates)
    assert after.value("baseline_ratio", settings="--partition=b") == pytest.approx(4 / 6)


def test_work_of_the_baseline_that_never_ran_here_fails(site, install):
    other = install("other")
    metrics = exported(other, f"--baseline {site.dir / 'base.json'}")
    assert metrics.by("verdict", "verdict", workload="pretrain_x") == {"fail": 1}
    assert not metrics.series & exported(site, "--baseline base.json").series


def test_a_slow_node_stays_a_fault_until_it_is_tested_again(site):
    [slow] = night(site, 1, 60_000, speeds=SLOW_NODE1)
    metrics = exported(site)
    assert metrics.by("node", "node_speed_ratio") == {"node0": 1, "node1": 0.5}
    assert metrics.by("node", "node_slow_ranks") == {"node1": 1}
    assert metrics.by("node", "findings", check="device_speed", severity="fail") == {"node1": 1}
    ranks = [{"rank": n, "host": f"other{n // 4}", "device": f"cuda:{n % 4}"} for n in range(8)]
    night(site, 0.5, 60_000, start={"ranks": ranks})
    avoided = exported(site)
    assert not avoided.named("findings")
    assert avoided.by("node", "open_fault_timestamp_seconds") == {"node1": slow.record.submitted_at}
    night(site, 0, 60_000)
    assert not exported(site).named("open_fault_timestamp_seconds")


AWKWARD = 'a "b" \\n\n} 1\nllmb_forged 1 é'


def awkward_check(session):
    session.measure(AWKWARD, 2, "µs", "lower", job=AWKWARD)
    session.measure("read", 3, "GB/s", "higher", bytes=4096)
    session.measure("read", 5, "GB/s", "higher", bytes=8192)
    session.flag(AWKWARD, "Once.", severity="warn")
    session.flag(AWKWARD, "Twice.", severity="warn")


def test_measurements_node_checks_and_users_text(site):
    recorded_check(site, awkward_check, env={"X": "\udcff"})
    checks = {
        "matmul_tflops": [700, 350],
        "all_reduce": [{"bytes": 1024, "busbw_gb_per_s": 40}],
        "slow_links": [["n2", "n1"]],
    }
    recorded_run(site, 1, scale=2, end={"node_checks": checks})
    metrics = exported(site)
    assert metrics.value("measurement", name=AWKWARD, node="n2", detail=f"job={AWKWARD}") == 2
    assert metrics.by("detail", "measurement", name="read", node="n1") == {"4 KiB": 3, "8 KiB": 5}
    assert metrics.value("findings", check=AWKWARD, node="n3") == 2
    assert metrics.by("device", "measurement", name="matmul") == {"cuda:0": 700, "cuda:1": 350}
    assert metrics.value("bus_bandwidth_bytes_per_second") == 40e9
    assert metrics.value("findings", node="n1", peer="n2", part="link") == 1
    assert not metrics.named("forged")


def accept(site, slurm=None, **faults):
    slurm = slurm or AcceptingSlurm(None)
    slurm.cluster = faulty(**faults)
    return site.dir / "acceptance" / slurm.accept(site)["id"]


@pytest.mark.slow
def test_each_nodes_latest_acceptance(install):
    site = install(**SETTINGS)
    slurm = AcceptingSlurm(None)
    accept(site, slurm, slow={("matmul", "n3", "cuda:1"): 0.5})
    first = exported(site)
    assert first.by("node", "accept_node_verdict", verdict="fail") == {"n3": 1}
    assert first.by("verdict", "accept_verdict", partition="gpu") == {"fail": 1}
    assert first.value("accept_node_timestamp_seconds", node="n1") == pytest.approx(
        slurm.now(), abs=60
    )
    assert not first.named("runs")
    accept(site, slurm, unavailable=dict.fromkeys(("n2", "n3"), Unavailable("drained")))
    drained = exported(site)
    assert drained.by("node", "accept_node_verdict", verdict="fail") == {"n3": 1}
    assert drained.by("node", "accept_node_verdict", verdict="untested") == {}
    accept(site, slurm)
    assert exported(site).by("verdict", "accept_node_verdict", node="n3") == {"pass": 1}
    (accept(site, slurm) / "revision-01/status.json").write_text("{")
    damaged = exported(site)
    assert damaged.by("node", "accept_node_verdict", verdict="pass") == {}
    assert damaged.value("unreadable_records") == 1


def test_the_file_is_replaced_whole_and_open_to_other_users(site):
    path = site.dir / "new/folder/x.prom"
    umask = os.umask(0o077)
    try:
        site.call(f"report -o {path}")
        with path.open() as reader:
            night(site, 0, 30_000)
            site.call(f"report -o {path}")
            assert Metrics(reader.read()).value("tokens_per_second") == pytest.approx(60_000)
    finally:
        os.umask(umask)
    assert Metrics(path.read_text()).value("tokens_per_second") == pytest.approx(30_000)
    assert [item.stat().st_mode & 0o777 for item in (path, *path.parents[:2])] == [
        0o644,
        0o755,
        0o755,
    ]
    assert list(path.parent.iterdir()) == [path]
    assert "end in .prom" in site.call("report --format prometheus -o x.txt").err
    assert "base.json" in site.call("report -o base.json/x.prom", code=2).err


def test_an_archive_gives_the_same_figures(site):
    site.call("archive --output runs.tar.zst")
    shutil.rmtree(site.dir / "workloads")
    assert exported(site, "runs.tar.zst").value("tokens_per_second") == pytest.approx(60_000)


def promtool(*words, text=None):
    done = subprocess.run(["promtool", *words], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.program("promtool")
def test_promtool_takes_every_documented_metric(install):
    site = install(**SETTINGS, acceptance={"tolerance": {"matmul": "20%"}})
    accept(site)
    slurm = AcceptingSlurm(faulty(links={"n1": 0.4}))
    with slurm.installed():
        flags = NodesToTest(None, ["n1"], ["n2", "n3"]).flags("1m", {})
        Acceptor(read_cluster(site.config, ignore), flags, ignore).run(Listener())
    checks = {"all_reduce": [{"bytes": 1024, "busbw_gb_per_s": 40}]}
    [run] = night(site, 1, 60_000, speeds=SLOW_NODE1, end={"node_checks": checks})
    result = json.loads((run.dir / "result.json").read_text())
    parts = {"data": 0.1, "compute": 0.6, "communication": 0.2, "optimizer": 0.1}
    site.write(run.dir / "result.json", json.dumps(result | {"step_breakdown_s": parts}))
    recorded_check(site, awkward_check, env={"X": "\udcff"})
    site.call("report -o base.json")
    metrics = exported(site, "--baseline base.json")
    promtool("check", "metrics", text=metrics.text)
    assert metrics.by("part", "step_part_seconds") == parts
    documented = set(re.findall(r"llmb_[a-z_]+", (ROOT / "docs/monitoring.md").read_text()))
    assert {sample.name for sample in metrics.samples} == documented
    for name in ("alerts.yml", "dashboard.json"):
        assert set(re.findall(r"llmb_[a-z_]+", (EXAMPLES / name).read_text())) <= documented


@pytest.mark.slow
@pytest.mark.program("promtool")
def test_the_example_rules():
    promtool("check", "rules", "--lint-fatal", EXAMPLES / "alerts.yml")
    promtool("test", "rules", ROOT / "tests/launcher/alerts_test.yml")
