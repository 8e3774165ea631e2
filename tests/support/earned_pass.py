"""A state machine that plants faults, runs `accept` in every way, and watches for a false pass.

The simulated cluster is the oracle. A fault counts as measured once a job's reports show it, which
is worked out here from the figures alone, with no code of the product.
"""

import itertools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from llmb_run.schedulers.base import Unavailable
from support.accepting import SETTINGS, AcceptingSlurm
from support.clusters import Simulation
from support.install import Install
from support.prometheus import Metrics
from support.simulated_slurm import Killed

NODES = [f"n{number}" for number in range(1, 7)]
_NODE = st.sampled_from(NODES)
_KINDS = [
    "matmul",
    "burn_in",
    "training",
    "rail",
    "flap",
    "uplink",
    "wide",
    "cut",
    "loss",
    "ports",
    "gpu",
]
_KINDS += ["wrong nodes", "wrong collectives", "wrong burn-in"]
_LEVELS = [
    "--level smoke",
    "--level quick",
    "--level quick",
    "--level standard",
    "--duration 10m",
    "--duration 1h",
]
_WEAKENINGS = [
    "",
    "",
    "--set rails=1",
    "--set soak_seconds=0",
    "--set matmul_size=1024",
    "--set collective_mb=8",
    "--peers-only",
]
# None of these says that a planted speed is good enough, which is the one way to accept a fault.
_SETTINGS = [
    {},
    {"tolerance": {"matmul": "20%", "pair_bandwidth": "30%", "training": "20%", "burn_in": "20%"}},
    {"expect": {"matmul": 500, "all_reduce": 150}},
    {"expect": {"matmul": 900}},
    {"oversubscription": "1:1"},
    {"contract": {"ports": 2, "port_gbit": 400}},
]


class Planted(NamedTuple):
    kind: str
    node: str

    @property
    def nodes(self):
        """The nodes that must not pass."""
        if self.kind == "cut":
            return self.node, NODES[NODES.index(self.node) - 3]
        return () if self.kind in ("uplink", "wide") else (self.node,)

    @property
    def switch(self):
        return f"s{NODES.index(self.node) // 2 + 1}" if self.kind == "uplink" else None

    def plant(self, cluster):
        kind, node = self
        if kind in ("matmul", "burn_in"):
            cluster.slow[kind, node, "cuda:1"] = 0.4
        elif kind == "training":
            cluster.slow[kind, node] = 0.2
        elif kind == "wide":
            cluster.slow["wide"] = 0.1
        elif kind in ("rail", "uplink"):
            cluster.links[self.switch or (node, 1)] = 0.3
        elif kind == "flap":
            cluster.flaps[node] = (0.1, 1.5, 15)
        elif kind in ("cut", "loss"):
            (cluster.cut if kind == "cut" else cluster.lossy).add(
                self.nodes if kind == "cut" else node
            )
        elif kind == "ports":
            cluster.facts[node] = {"ports up": "1"}
        elif kind == "gpu":
            cluster.facts[node, "cuda:0"] = {"device": "NVIDIA A100-SXM4-80GB"}
        else:
            cluster.wrong_in[node] = kind.removeprefix("wrong ")

    def shows_in(self, job):
        """Whether a job's reports have this fault in them."""
        kind, node = self
        own = [item for item in job.measurements if item.labels.get("node") == node]
        if kind in ("matmul", "burn_in", "training"):
            return any(
                item.name == kind and item.value < (3000 if kind == "training" else 350)
                for item in own
            )
        if kind == "wide":
            return any(item.name == "all_reduce" and item.value < 15 for item in job.measurements)
        transfers = [item for item in job.transfers if node in (item.sender, item.receiver)]
        if kind == "rail":
            return any(len(item.rates) > 1 for item in transfers)
        if kind == "flap":
            return any(min(item.worst) < 0.5 * min(item.best) for item in transfers)
        if kind == "uplink":
            behind = NODES[NODES.index(node) // 2 * 2 :][:2]
            across = [
                item
                for item in job.transfers
                if item.sender in behind and item.receiver not in behind
            ]
            return any(
                a.round == b.round and a.turn == b.turn
                for a, b in itertools.combinations(across, 2)
            )
        if kind == "cut":
            return any(
                {item.node, peer} == set(self.nodes) for item in job.probes for peer in item.silent
            )
        if kind == "loss":
            return any(
                count > 4 and node in (item.node, peer)
                for item in job.probes
                for peer, count in item.lost.items()
            )
        if kind == "gpu":
            return any(
                "A100" in item.facts.get("device", "") for item in job.notes if item.node == node
            )
        if kind == "ports":  # only beside a node that has more
            return any(item.facts.get("ports up") == "1" for item in job.notes if item.node == node)
        return any(item.nodes == [node] for item in job.findings)


class EarnedPass(RuleBasedStateMachine):
    def __init__(self, totals):
        super().__init__()
        self.totals = totals
        self.folder = tempfile.TemporaryDirectory()
        self.site = Install(Path(self.folder.name), **SETTINGS)
        self.cluster = Simulation(leaves=3, each=2, devices=2, spread=0.005)
        self.slurm = AcceptingSlurm(self.cluster)
        self.planted, self.measured = set(), set()
        self.jobs_seen = 0

    @initialize(
        kind=st.sampled_from(_KINDS),
        node=_NODE,
        level=st.sampled_from(_LEVELS),
        has_passed=st.booleans(),
    )
    def begin(self, kind, node, level, has_passed):
        if has_passed:
            assert self.accept("--level quick")["verdict"] == "pass"
        self.plant(kind, node)
        self.accept(level)

    def plant(self, kind, node):
        is_free = all(node != other.node and kind != other.kind for other in self.planted)
        if is_free and len(self.planted) < 2:
            self.planted.add(Planted(kind, node))
            self.apply_faults()

    def repair(self, pick):
        for fault in sorted(self.planted)[pick : pick + 1]:
            self.planted.remove(fault)
            self.measured.discard(fault)
        self.apply_faults()

    def apply_faults(self):
        cluster = self.cluster
        cluster.slow, cluster.links, cluster.flaps, cluster.facts, cluster.wrong_in = (
            {} for _ in range(5)
        )
        cluster.cut, cluster.lossy = set(), set()
        for fault in self.planted:
            fault.plant(cluster)

    @rule(
        command=st.one_of(
            st.sampled_from(["--retest", "--retest", "--resume", "--resume --peers-only"]),
            st.builds(lambda node: f"--retest --nodelist {node}", _NODE),
            st.builds(
                lambda level, nodes, weakening: (
                    f"{level} {weakening} " + (f"--nodelist {','.join(nodes)}" if nodes else "")
                ),
                st.sampled_from(_LEVELS),
                st.just([]) | st.lists(_NODE, min_size=1, max_size=4, unique=True),
                st.sampled_from(_WEAKENINGS),
            ),
        ),
        new_fault=st.none() | st.tuples(st.sampled_from(_KINDS), _NODE),
        repaired=st.integers(0, 4).map(lambda number: 4 - number),
        busy=st.just([]) | st.lists(_NODE, max_size=4),
        crashes=st.just([]) | st.lists(st.booleans(), max_size=3),
        dies_after=st.none() | st.none() | st.integers(0, 16),
        settings=st.none() | st.sampled_from(_SETTINGS),
    )
    def run_accept(self, command, new_fault, repaired, busy, crashes, dies_after, settings):
        """This is the only rule, so that every step runs the command."""
        self.repair(repaired)
        if new_fault:
            self.plant(*new_fault)
        if settings is not None:
            config = yaml.safe_load(self.site.config.read_text())
            self.site.config.write_text(yaml.safe_dump(config | {"acceptance": settings}))
        self.cluster.unavailable = dict.fromkeys(busy, Unavailable("busy"))
        self.cluster.crashes = list(crashes)
        jobs = itertools.count()

        def die():
            if next(jobs) == dies_after:
                raise Killed

        self.slurm.before_job = die
        self.accept(command)

    def accept(self, flags):
        answer = self.slurm.call(self.site, f"accept --json {flags}")
        self.slurm.before_job = lambda: None
        with self.slurm.installed():
            self.slurm.sleep(60)  # a killed launcher's jobs keep running
        self.totals["commands"] += 1
        new_jobs = self.slurm.ran[self.jobs_seen :]
        self.jobs_seen = len(self.slurm.ran)
        self.measured |= {
            fault
            for fault in self.planted
            for _, _, job in new_jobs
            if fault.shows_in(job) and self.is_told_apart(fault, job)
        }
        verdict = None
        if answer and answer.code in (0, 3):
            verdict = json.loads(answer.out)
            assert (answer.code == 0) == (verdict["verdict"] == "pass")
            self.totals[verdict["verdict"]] += 1
            self.check_verdict(verdict)
        elif answer:
            assert answer.code == 1 and (
                "--resume" in answer.err or "--nodelist" in answer.err or "--set" in answer.err
            ), answer.err
        self.check_export()
        return verdict

    def is_told_apart(self, fault, job):
        """A node with too few ports can only be known by a node that has more."""
        if fault.kind != "ports":
            return True
        step = [
            other for _, _, other in self.slurm.ran if abs(int(other.job_id) - int(job.job_id)) == 1
        ]
        return (
            self.jobs_seen == len(self.slurm.ran)
            and all(other.notes for other in step)
            and len(step) == 2
        )

    def check_verdict(self, verdict):
        switches = {item["name"]: item["verdict"] for item in verdict["switches"]}
        for fault in self.measured:
            self.totals["checks of a measured fault"] += 1
            if set(fault.nodes) <= verdict["nodes"].keys():
                assert "pass" not in map(verdict["nodes"].get, fault.nodes), fault
            assert switches.get(fault.switch) != "pass", fault
            assert verdict["verdict"] != "pass" or verdict["nodelist"], fault

    def check_export(self):
        if not self.measured:
            return
        metrics = Metrics(self.slurm.call(self.site, "report --format prometheus", code=0).out)
        passed = {
            name
            for label, metric in (("node", "node_"), ("switch", "switch_"), ("partition", ""))
            for name in metrics.by(label, f"accept_{metric}verdict", verdict="pass")
        }
        for fault in self.measured:
            assert passed.isdisjoint((*fault.nodes, fault.switch, "gpu")), (fault, passed)

    def teardown(self):
        self.folder.cleanup()
        self.totals["sequences"] += 1
