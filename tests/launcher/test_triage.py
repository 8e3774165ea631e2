"""`triage` over several nights on a simulated Slurm, and the example files that go with it."""

import os
import time
from datetime import datetime

import pytest

from llmb_run.schedulers.base import Unavailable
from llmb_run.schedulers.commands import CommandResult
from llmb_run.topology.hostlist import expand
from support import ROOT
from support.accepting import SETTINGS, AcceptingSlurm
from support.clusters import Simulation
from support.prometheus import Metrics
from support.recipes import end_run, new_run, recorded_run
from support.simulated_slurm import Killed

pytestmark = pytest.mark.slow

GATE = "--baseline base.json --tag nightly --max-age 10m"


class Nights(AcceptingSlurm):
    """Three switches of four nodes, and a baseline of 60,000 tokens/s."""

    def __init__(self, site):
        super().__init__(Simulation())
        self.site = site
        # The node lists that only Slurm knows, by job.
        self.node_lists = {}
        self.night(60_000, "n[1-2]")
        site.call("report -o base.json")

    def run(self, command, *more, **options):
        if command[0] == "squeue" and command[-1] == "--format=%N":
            return CommandResult(1, "", "slurm_load_jobs error: Invalid job id specified")
        if command[-1] == "--format=NodeList":
            [job] = (word[7:] for word in command if word.startswith("--jobs="))
            return CommandResult(0, f"{self.node_lists.get(job, 'None assigned')}\n", "")
        return super().run(command, *more, **options)

    def night(self, rate, nodes):
        self.sleep(86_400)
        hosts = expand(nodes)
        ranks = [
            {"rank": rank, "host": hosts[rank * len(hosts) // 8], "device": f"cuda:{rank}"}
            for rank in range(8)
        ]
        recorded_run(self.site, rate, start={"ranks": ranks}, **self.tonight())

    def tonight(self):
        return {"submitted_at": self.now(), "batch": f"night{self.now()}", "tag": "nightly"}

    def triage(self, code=3):
        return self.call(self.site, f"triage {GATE}", code=code).out

    def export(self):
        return Metrics(self.call(self.site, f"report --format prometheus {GATE}", code=0).out)

    def named(self):
        found = self.export().named("accept_fault_timestamp_seconds")
        names = ("part", "node", "switch")
        return {" ".join(filter(None, map(item.labels.get, names))) for item in found}


class SimulatedDatetime(datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.fromtimestamp(time.time(), tz)


@pytest.fixture
def nights(install, monkeypatch):
    monkeypatch.setattr("llmb_run.accept.record.datetime", SimulatedDatetime)
    return Nights(install(**SETTINGS))


def test_the_part_is_named_and_stays_named_until_the_users_retest(nights):
    nights.night(60_000, "n[3-4]")
    assert "The runs pass" in nights.triage(code=0) and not nights.jobs

    nights.cluster.links = {"n4": 0.4}
    nights.night(44_000, "n[4-5]")
    out = nights.triage()
    assert "Testing n[4-5], with n[1,6,9-10] as peers." in out and "FAIL  host n4" in out
    assert nights.named() == {"host n4"}
    assert nights.export().by("verdict", "triage_verdict") == {"fail": 1}

    # The link is good for now, but nobody has repaired it.
    nights.cluster.links = {}
    nights.night(44_000, "n[3-4]")
    out = nights.triage()
    assert "Still open since accept-" in out and "Testing n3, with n[1-2,5] as peers." in out
    assert nights.named() == {"host n4"}
    assert nights.export().by("node", "accept_node_verdict", verdict="pass") == {}

    nights.cluster.slow = {("matmul", "n9", "cuda:1"): 0.7}
    nights.night(44_000, "n9")
    assert "Testing n9, with n[10-12] as peers." in nights.triage()
    [device] = nights.export().named("accept_fault_timestamp_seconds", part="device")
    assert (device.labels["node"], device.labels["unit"]) == ("n9", "cuda:1")

    nights.cluster.slow = {}
    for left in ({"host n4"}, set()):
        assert nights.accept(nights.site, "--retest")["verdict"] == "pass"
        assert nights.named() == left
    nights.night(60_000, "n[1-2]")
    assert not nights.export().named("triage_verdict")


def test_a_slow_uplink_between_two_switches_is_named_by_a_third(nights):
    nights.cluster.links = {"s1": 0.1}
    nights.night(44_000, "n[1,5]")
    nights.triage()
    assert nights.named() == {"switch s1"}


def test_a_pass_changes_nothing_that_an_acceptance_has_said(nights):
    nights.cluster.links = {"s1": 0.5}
    nights.cluster.unavailable = {"n12": Unavailable("drained", "")}
    nights.accept(nights.site)
    nights.cluster.links, nights.cluster.unavailable = {}, {}
    nights.night(44_000, "n[1-3,5-7,10,12]")
    before = nights.export()
    assert nights.named() == {"switch s1"}
    out = nights.triage()
    assert "PASS" in out and "Still open" in out and "No faulty part" not in out
    after = nights.export()
    assert after.by("verdict", "triage_verdict") == {"pass": 1}
    accepted = [item for item in before.samples if item.name.startswith("llmb_accept")]
    assert accepted == [item for item in after.samples if item.name.startswith("llmb_accept")]
    assert after.by("verdict", "verdict") == {"fail": 1}


def test_a_pass_does_not_clear_a_rank_that_was_slow_in_training(nights):
    nights.sleep(86_400)
    ranks = [{"rank": n, "host": f"n{n // 4 + 1}", "device": f"cuda:{n % 4}"} for n in range(8)]
    speeds = [1] * 7 + [0.5]
    recorded_run(nights.site, 60_000, speeds=speeds, start={"ranks": ranks}, **nights.tonight())
    assert "No faulty part was found, and the runs still do not pass" in nights.triage()
    assert nights.export().by("node", "open_fault_timestamp_seconds").keys() == {"n2"}
    assert nights.export().by("verdict", "verdict") == {"fail": 1}


def test_a_job_that_died_before_it_reported_is_looked_up(nights):
    nights.sleep(86_400)
    nights.cluster.frames = {"n7"}
    for nodes in ("n[7-8]", None):
        run = end_run(new_run(nights.site, 8, **nights.tonight() | {"batch": "bad"}), "FAILED")
        nights.node_lists |= {run.record.job_id: nodes} if nodes else {}
    out = nights.triage()
    assert f"Job {run.record.job_id} left no record of its nodes." in out
    assert nights.named() == {"link n7"}


def test_busy_nodes_and_a_night_without_runs_name_nothing(nights):
    nights.night(44_000, "n[1-2]")
    nights.cluster.unavailable = dict.fromkeys(nights.cluster.nodes[2:], Unavailable("busy", ""))
    nights.cluster.unavailable["n2"] = Unavailable("drained", "")
    out = nights.triage()
    assert "Testing n[1-2]." in out and "the test is incomplete" in out
    assert nights.export().by("verdict", "triage_verdict") == {"inconclusive": 1}
    nights.sleep(86_400)
    count = len(nights.jobs)
    assert "No recent run is to blame" in nights.triage() and len(nights.jobs) == count


def test_it_neither_displaces_nor_blocks_the_users_acceptance(nights):
    def kill():
        raise Killed

    def interrupted(line):
        nights.before_job = kill
        assert nights.call(nights.site, line) is None
        nights.before_job = lambda: None

    nights.cluster.links = {"n11": 0.4}
    interrupted("accept --level quick")
    nights.night(44_000, "n[1-2]")
    nights.triage()
    own = nights.accept(nights.site, "--resume")
    assert len(own["nodes"]) == 12 and own["verdict"] == "fail"

    nights.night(44_000, "n[1-2]")
    interrupted(f"triage {GATE}")
    assert nights.export().by("verdict", "triage_verdict") == {"inconclusive": 1}
    nights.cluster.links = {}
    retest = nights.accept(nights.site, "--retest")
    assert (retest["verdict"], retest["history"][0]["id"]) == ("pass", own["id"])


def test_the_examples_are_copied_and_an_edited_one_is_kept(install):
    site = install()
    site.config.unlink()
    site.call("examples mine")
    originals = [path for path in (ROOT / "examples").rglob("*") if path.is_file()]
    assert len(originals) >= 8
    for path in originals:
        copy = site.dir / "mine" / path.relative_to(ROOT / "examples")
        assert copy.read_bytes() == path.read_bytes()
        assert os.access(copy, os.X_OK) == (path.suffix == ".sh")
    edited = site.write("mine/monitoring/scrontab", "edited")
    assert "--force" in site.call("examples mine", code=1).err and edited.read_text() == "edited"
    site.call("examples mine --force")
    assert "nightly.sh" in edited.read_text()
