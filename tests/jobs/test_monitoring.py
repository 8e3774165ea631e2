"""The example's nightly job, with a real node-exporter and a real Prometheus behind it."""

import json
import os
import shutil
import signal
import subprocess
import time
from xml.etree import ElementTree

import pytest
import yaml

from llmb_run.runs.tags import new_acceptance_tag
from support import ROOT, eventually
from support.install import SHORT_NODES, any_speed_but, pid_on, program_of
from support.prometheus import EXAMPLES, Metrics, scraping
from support.recipes import own_workload, recorded_run
from support.slowing import slowed

pytestmark = pytest.mark.slow

# It keeps a pace of 20 ticks a second on a busy machine too, unless its process is held up.
PACE = """
import os, pathlib, time
from llmb_run.checks import Check, main

class Pace(Check):
    def run(self):
        while pathlib.Path(os.environ["WAIT_FILE"]).exists():
            time.sleep(0.05)
        began = time.perf_counter()
        for _ in range(10):
            time.sleep(0.05)
        self.session.measure("pace", 10 / (time.perf_counter() - began), "1/s", "higher")

main(Pace)
"""
WORK = {"workload": "check_pace", "model_size": "1b", "dtype": "fp32", "scale": 1}
BASELINE = {"configurations": [WORK | {"measurements": [{"name": "pace", "mean": 10}]}]}


class Nightly:
    """An install that is set up as the examples expect it, but for its path."""

    def __init__(self, install, folder):
        self.repo = folder / "repo"
        self.wait_file = folder / "wait"
        settings = own_workload(self.repo, "check_pace", PACE, process_group=False)
        variables = {"WAIT_FILE": str(self.wait_file), "LLMB_NODE_NAME": "n1"}
        self.site = install(folder / "llmb", environment=variables, **settings)
        self.site.write("baseline.json", json.dumps(BASELINE))
        self.file = self.site.dir / "metrics/llmb.prom"
        shutil.copy(EXAMPLES / "nightly.sh", self.site.dir)
        (folder / ".local/bin").mkdir(parents=True)
        program_of(ROOT, folder / ".local/bin")
        self.env = {"HOME": str(folder), "PATH": os.defpath, "REPEATS": "1"}
        self.env["TRIAGE"] = "no"

    def by_scrontab(self):
        *_, entry = self._example("scrontab").splitlines()
        return self._start(entry.split(maxsplit=5)[5], {})

    def by_gitlab(self):
        job = yaml.safe_load(self._example("gitlab-ci.yml"))["nightly"]
        return self._start("\n".join(job["script"]), job["variables"])

    def metrics(self):
        return Metrics(self.file.read_text())

    def _example(self, name):
        return (EXAMPLES / name).read_text().replace("/shared/llmb", str(self.site.dir))

    def _start(self, command, variables):
        return subprocess.Popen(
            ["bash", "-c", command],
            cwd=self.site.dir,
            env=self.env | variables,
            umask=0o077,
            start_new_session=True,
        )


@pytest.fixture
def nightly(short_tmp, install):
    return Nightly(install, short_tmp)


def dashboard_queries():
    variables = {"$install": ".*", "$tag": ".*", "$max_age_hours": "30"}
    for panel in json.loads((EXAMPLES / "dashboard.json").read_text())["panels"]:
        [target] = panel["targets"]
        expression = target["expr"]
        for name, value in variables.items():
            expression = expression.replace(name, value)
        yield panel["title"], expression


@pytest.mark.program("prometheus")
@pytest.mark.program("prometheus-node-exporter")
def test_prometheus_alerts_on_a_slowed_night_and_not_on_a_healthy_one(nightly, tmp_path):
    site = nightly.site
    assert nightly.by_gitlab().wait() == 0
    assert ElementTree.parse(site.dir / "verdicts.xml").find(".//testcase") is not None
    other_user = "nobody" if os.geteuid() == 0 else None
    with scraping(nightly.file.parent, tmp_path, other_user) as prometheus:
        prometheus.await_file(nightly.file)
        assert prometheus.firing() == {}

        nightly.wait_file.touch()
        began = time.time()
        night = nightly.by_scrontab()
        with slowed(pid_on(site, "n1", "check_pace", began), speed=0.05, period_s=0.6):
            nightly.wait_file.unlink()
            assert night.wait() == 3
        prometheus.await_file(nightly.file)
        alerts = prometheus.firing()
        assert alerts.keys() == {"LlmbSlowerThanBaseline", "LlmbGateNotPassed"}
        [summary] = alerts["LlmbSlowerThanBaseline"]
        assert summary.startswith("check_pace_1b at scale 1 ran at ")

        # A second file beside it, with what the other panels show, and with awkward text.
        verdict = {"schema_version": 1, "verdict": "fail", "partition": None, "switches": []}
        verdict |= {"finished_at": "2026-03-02T08:09:00+00:00", "nodes": {"n1": "fail"}}
        site.write(f"acceptance/{new_acceptance_tag()}/verdict.json", json.dumps(verdict))
        recorded_run(site, 60_000, tag="other", speeds=[1] * 7 + [0.5], env={"X": '"\\\n\udcff'})
        other_file = nightly.file.with_name("other.prom")
        site.call(f"report --tag other -o {other_file}")
        prometheus.await_file(other_file)
        assert prometheus.query("node_textfile_scrape_error == 0")
        exported = len(nightly.metrics().samples) + len(Metrics(other_file.read_text()).samples)
        assert len(prometheus.query('{__name__=~"llmb_.*"}')) == exported
        queries = dict(dashboard_queries())
        assert [title for title, query in queries.items() if not prometheus.query(query)] == [
            "Last night's triage"
        ]
        assert prometheus.query(queries["Tokens per second"].replace("30 * 3600", "0")) == []


@pytest.mark.long
@pytest.mark.train
@pytest.mark.program("prometheus")
@pytest.mark.program("prometheus-node-exporter")
def test_a_bad_night_is_triaged_and_an_alert_names_the_part(nightly, tmp_path):
    (nightly.repo / "check_pace/train.py").write_text(PACE.replace("10 /", "0.1 /"))
    acceptance = {"expect": {"matmul": 1000}, "tolerance": any_speed_but("matmul")}
    with nightly.site.config.open("a") as config:
        yaml.safe_dump({"acceptance": acceptance}, config)
    nightly.env |= {"TRIAGE": "yes", "TRIAGE_FLAGS": SHORT_NODES, "LLMB_NODE_NAME": "n1"}
    assert nightly.by_scrontab().wait() == 3
    with scraping(nightly.file.parent, tmp_path) as prometheus:
        prometheus.await_file(nightly.file)
        assert prometheus.firing()["LlmbAcceptanceFailed"] == {
            "device n1 cpu:0 failed acceptance (slow, matmul).",
            "device n1 cpu:1 failed acceptance (slow, matmul).",
        }
        [shown] = prometheus.query(dict(dashboard_queries())["Last night's triage"])
        assert shown["metric"]["verdict"] == "fail"


def test_the_nightly_exports_whatever_goes_wrong(nightly):
    script = nightly.repo / "check_pace/train.py"
    script.write_text("raise SystemExit(1)")
    assert nightly.by_scrontab().wait() == 3
    assert nightly.metrics().by("state", "runs") == {"failed": 1}
    assert nightly.metrics().by("verdict", "verdict") == {"fail": 1}

    script.write_text(PACE)
    nightly.wait_file.touch()
    began = time.time()
    night = nightly.by_scrontab()
    pid_on(nightly.site, "n1", "check_pace", began)
    assert nightly.by_gitlab().wait() == 75  # it leaves the night that is running alone
    assert nightly.metrics().by("state", "runs") == {"failed": 1}
    os.killpg(night.pid, signal.SIGTERM)  # as at the time limit of a cron or CI job
    eventually(lambda: nightly.metrics().by("state", "runs") == {"unfinished": 1}, 60)
    assert night.wait() != 0
    nightly.wait_file.unlink()
    nightly.site.call("jobs wait")

    nightly.site.write("baseline.json", "{")
    assert nightly.by_scrontab().wait() == 1
    assert nightly.metrics().by("state", "runs") == {"valid": 1}
    assert not nightly.metrics().named("verdict")
