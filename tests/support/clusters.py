"""A simulated cluster of H100s, which answers the steps of an acceptance as its jobs would."""

import itertools
import random

from llmb_run.accept.evidence import Evidence, JobEvidence, Rules, StageRun
from llmb_run.accept.reading import identity_of
from llmb_run.accept.record import AcceptanceAttempt, AcceptanceRequest, SentStep
from llmb_run.accept.rules.judge import judge
from llmb_run.accept.rules.links import Links
from llmb_run.accept.schedule import Scope, next_step, scope_of_retest
from llmb_run.contract.records.events import EventWriter
from llmb_run.contract.records.measurement import LINE_RATE, Measurement, Note
from llmb_run.contract.records.summary import write_result
from llmb_run.runs.batch import Batch
from llmb_run.runs.store import Store
from llmb_run.runs.tags import new_acceptance_tag
from llmb_run.topology.criteria import COLLECTIVES, CRITERIA
from support.fabrics import Network, tree
from support.recipes import end_run, new_run

H100 = "NVIDIA H100 80GB HBM3"
GIB = {"bytes": 2**30}
# What a healthy part reaches, and the labels of the published method.
OF_DEVICE = {
    "matmul": (730, {"size": 8192, "dtype": "bf16"}),
    "memory_bandwidth": (2900, GIB),
    "host_to_device": (52, GIB),
    "device_to_host": (52, GIB),
}
OF_NODE = {
    "node_all_reduce": (466, {**GIB, "ranks": 8}),
    "storage_write": (1.2, GIB),
    "storage_read": (2.5, GIB),
}
NOISE = 0.003


class Simulation:
    """Change its faults between attempts, as a repair would.

    `slow` holds shares of the healthy speed, by (check, node, device) or (check, node), or by
    the check alone for all. `links` is as for a Network.
    """

    def __init__(self, leaves=3, each=4, devices=8, spread=0.015, seed=0, level="quick", **network):
        self.text = tree(leaves, each, network.pop("pods", 1))
        self.devices = devices
        self.level = level
        self.rules = Rules()
        self.slow, self.links, self.facts, self.digests = {}, {}, {}, {}
        self.unavailable, self.unread = {}, {}
        # By node, the stage in which it hangs. The other nodes in its job are cut off.
        self.hangs_in = {}
        self.has_topology = True
        self.steps, self.runs = [], []
        self._seed = seed
        self._rng = random.Random(seed)
        self._network_options = {"rails": devices, "spread": spread, **network}
        self._spread = spread
        self._own = {}
        self._ids = itertools.count(1000)
        self.nodes = [f"n{number + 1}" for number in range(leaves * each)]

    def accept(self):
        self.steps, self.runs = [], []
        return self._attempt(Scope(0, self.nodes))

    def retest(self):
        attempt = self.runs[-1].attempt + 1
        return self._attempt(scope_of_retest(attempt, self.judgement(), self.nodes))

    def judgement(self):
        return judge(self.evidence(), self.rules)

    def evidence(self):
        topology = self._network.topology if self.has_topology else self._network.topology.of([])
        return Evidence(self.level, self.nodes, topology, self.runs)

    def _attempt(self, scope):
        rng = random.Random(self._seed)
        self._network = Network(self.text, slow=self.links, rng=rng, **self._network_options)
        while step := next_step(self.evidence(), scope, self.rules, self.unavailable):
            jobs = [self._job(step.stage, nodes) for nodes in step.groups]
            jobs.append(JobEvidence(None, skipped=step.skipped))
            self.steps.append(step)
            self.runs.append(
                StageRun(step.stage, scope.attempt, step.subjects, step.partners, jobs)
            )
        return self.judgement()

    def _job(self, stage, nodes):
        job = JobEvidence(str(next(self._ids)))
        if hung := [node for node in nodes if self.hangs_in.get(node) == stage]:
            if len(nodes) == 1:
                job.lost = {nodes[0]: "it hung"}
            elif stage != "nodes":
                job.problem = "all ranks are waiting for a transfer"
                self.hangs_in |= dict.fromkeys(hung, "nodes")
            return job
        job.finished = list(nodes)
        if stage == "fabric":
            self._test_fabric(nodes, job)
        elif stage == "collectives":
            for name in COLLECTIVES:
                self._measure(job, name, 360, GIB)
        elif stage == "scaling":
            self._measure(job, "training", 9600, {"model": "8b", "ranks": 8 * len(nodes)})
        for node in nodes:
            if stage == "nodes":
                self._test_node(node, job)
            elif stage == "burn-in":
                self._burn_in(node, job)
            elif stage == "training":
                self._measure(job, "training", 10_000, {"model": "8b", "ranks": 8}, node=node)
        return job

    def _test_node(self, node, job):
        facts = {"devices": str(self.devices), "kernel": "6.8.0", "ports up": str(self.devices)}
        job.notes.append(Note("inventory", node, None, facts | self.facts.get(node, {})))
        job.notes.append(Note("unread", node, None, self.unread.get(node, {})))
        for device in (f"cuda:{index}" for index in range(self.devices)):
            facts = {"device": H100, "UUID": f"GPU-{node}-{device[5:]}", "NVLinks up": "18"}
            facts |= self.facts.get((node, device), {})
            answer = {"method": H100, "digest": self.digests.get((node, device), "1-2")}
            job.notes += [
                Note("inventory", node, device, facts),
                Note("answer", node, device, answer),
            ]
            for check, (rate, labels) in OF_DEVICE.items():
                self._measure(job, check, rate, labels, node=node, device=device)
                is_hot = (check, node, device) in self.slow
                conditions = {
                    "SM clock": "1260 MHz" if is_hot else "1755 MHz",
                    "temperature": "88 °C" if is_hot else "64 °C",
                    "throttled by": "thermal slow-down" if is_hot else "power cap",
                    "new errors": "none",
                }
                job.notes.append(Note(check, node, device, conditions))
        for check, (rate, labels) in OF_NODE.items():
            self._measure(job, check, rate, labels, node=node)

    def _burn_in(self, node, job):
        """A device that was slow when it was cold stays so."""
        rate, labels = OF_DEVICE["matmul"]
        for device in (f"cuda:{index}" for index in range(self.devices)):
            cold = self.slow.get(("matmul", node, device), self.slow.get("matmul", 1))
            self._measure(job, "burn_in", cold * rate, labels, node=node, device=device)

    def _test_fabric(self, nodes, job):
        evidence = self.evidence()
        known = Links(evidence, self.rules).typical_rate
        options = {"known_rate": known, "on_cpu": self.rules.on_cpu}
        job.transfers = self._network.test(nodes, evidence.topology, **options).transfers
        for node, rail in itertools.product(nodes, range(self.devices)):
            facts = {"port": f"mlx5_{rail}", LINE_RATE: "400", "new errors": "none"}
            job.notes.append(Note("pair_bandwidth", node, f"rail {rail}", facts))

    def _measure(self, job, check, rate, labels, **place):
        part = (check, *place.values())
        # A part keeps its own speed from job to job, so that a repeat cannot average it away.
        if part not in self._own:
            self._own[part] = self._rng.gauss(1, self._spread)
        share = self.slow.get(part, self.slow.get(check, 1))
        value = rate * share * self._own[part] * self._rng.gauss(1, NOISE)
        job.measurements.append(
            Measurement(check, value, CRITERIA[check].unit, "higher", {**labels, **place})
        )


def store(site, simulation):
    """Leave a quick acceptance in an install, as its jobs and its launcher would have."""
    request = AcceptanceRequest(
        started_at="2026-03-02T08:00:00+00:00",
        user="ops",
        scheduler="slurm",
        gpu_type="h100",
        level="quick",
        partition="gpu",
        nodelist=None,
        reservation=None,
        duration_s=0,
        queue_time_s=0,
        peers_only=False,
        overrides={},
        nodes=simulation.nodes,
        unavailable=simulation.unavailable,
        topology=simulation.evidence().topology.as_text(),
        has_fabric=True,
        scope=Scope(0, simulation.nodes),
        retest_of=None,
    )
    attempt = AcceptanceAttempt.create(site.dir, new_acceptance_tag(), request)
    for index, (step, done) in enumerate(zip(simulation.steps, simulation.runs, strict=True)):
        batch = Batch.create(Store(site.dir))
        attempt.add_step(index, SentStep(**vars(step), batch=batch.id))
        for place, (nodes, job) in enumerate(zip(step.groups, done.jobs, strict=False)):
            place_in_batch = {"batch": batch.id, "batch_job": identity_of(place), "tag": attempt.id}
            run = new_run(site, 8 * len(nodes), workload=f"accept_{step.stage}", **place_in_batch)
            batch.claim(identity_of(place), run.dir)
            _write_events(run, step.stage, nodes, job)
    attempt.finish("2026-03-02T08:09:00+00:00")
    return attempt


def _write_events(run, stage, nodes, job):
    is_solo = stage == "nodes"
    for number, own in enumerate([[node] for node in nodes] if is_solo else [nodes]):
        log = EventWriter(run.dir, node_rank=number if is_solo else None)
        hosts = own if is_solo else [node for node in own for _ in range(8)]
        ranks = [{"rank": rank, "host": host, "device": "cuda"} for rank, host in enumerate(hosts)]
        size = len(nodes) if is_solo else len(ranks)
        log.append("start", ranks=ranks, first_step=1, max_steps=0, planned_world_size=size)
        for item in (*job.measurements, *job.notes, *job.transfers):
            node = item.labels.get("node") if isinstance(item, Measurement) else None
            if not is_solo or (node or item.node) in own:
                log.report(item)
        if stage == "fabric":
            log.report(Measurement("pair_bandwidth", 48.0, "GB/s", "higher"))
        if job.finished:
            log.append("end", status="completed")
    write_result(run.dir)
    end_run(run, "COMPLETED" if job.finished else "TIMEOUT")
