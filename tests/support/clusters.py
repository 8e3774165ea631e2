"""A simulated cluster of H100s, which answers the steps of an acceptance as its jobs would."""

import itertools
import random

from llmb_run.accept.evidence import Contract, Evidence, JobEvidence, Rules, StageRun
from llmb_run.accept.judge import Judge
from llmb_run.accept.schedule import Targets, next_step, targets_of_retest
from llmb_run.contract.records.measurement import LINE_RATE, Finding, Measurement, Note, Probes
from llmb_run.topology.criteria import CRITERIA, CROSS_RAIL, LATENCY, MID_SIZE
from llmb_run.topology.probing import probe_offsets
from llmb_run.topology.rounds import ring_rounds
from llmb_run.topology.tree import Topology
from support import storage
from support.fabrics import Network, jitter, tree

H100 = "NVIDIA H100 80GB HBM3"
ON_H100 = Rules(contract=Contract(gpu="h100"))
# The workloads' defaults on a GPU.
PARAMS = {"matmul_size": 8192, "matmul_seconds": 30, "copy_mb": 1024, "copy_seconds": 1}
PARAMS |= {"all_reduce_mb": 1024, "storage_mb": 256, "collective_mb": 1024, "iterations": 20}
PARAMS |= {"pair_message_mb": 256, "pair_seconds": 2, "soak_seconds": 16, "rails": 8}
PARAMS |= {"burn_in_s": 3600, "max_steps": 50}
PARAMS |= storage.PARAMS
# What a healthy part reaches, as published.
OF_DEVICE = {"matmul": 730, "memory_bandwidth": 2900, "host_to_device": 52, "device_to_host": 52}
OF_STORAGE = {"storage_write": 1.2, "storage_read": 2.5}
# With eight ports of 400 Gb/s. Those at the middle size are assumed.
OF_CLUSTER = {"all_reduce": 360, "all_gather": 350, "reduce_scatter": 350, "all_to_all": 45}
LLAMA_8B = {"model": "8b", "parameters": 8_030_261_248, "tokens": 8192}


class Simulation:
    """Change its faults between attempts, as a repair would.

    `slow` holds shares of the healthy speed, by (check, node, device) or (check, node), or by
    the check alone for all. A share may be a list, of one for each job. `wide` slows the
    collectives of over half of the nodes. `links` and `flaps` are as for a Network.
    """

    def __init__(self, leaves=3, each=4, devices=8, spread=0.015, seed=0, level="quick", **network):
        self.text = tree(leaves, each, network.pop("pods", 1))
        self.devices = devices
        self.level = level
        self.rules = ON_H100
        self.slow, self.links, self.flaps, self.facts, self.digests = {}, {}, {}, {}, {}
        self.unavailable, self.unread = {}, {}
        # By node, the stage in which it hangs. The other nodes in its job are cut off.
        self.hangs_in = {}
        # By node, the stage in which it gives a wrong answer.
        self.wrong_in = {}
        # Nodes and pairs whose TCP packets are all dropped, whose full-size ones are, and that
        # lose 2%. Those in `dead_paths` answer TCP, but end any job that uses their ports.
        self.cut, self.frames, self.lossy, self.dead_paths = set(), set(), set(), set()
        # For each of the next jobs over several nodes: whether it crashes after it has reported.
        self.crashes = []
        self.has_topology = True
        self.paths = []
        self.storage = storage.FileSystems(lambda *part: self._share(part), seed)
        self.steps, self.runs = [], []
        self.nodes = [f"n{number + 1}" for number in range(leaves * each)]
        self._seed = seed
        self._rng = random.Random(seed)
        self._network_options = {"rails": devices, "spread": spread, **network}
        self._noise = network.get("noise", 0.003), network.get("heavy_tails", False)
        self._spread = spread
        self._own = {}
        self._ids = itertools.count(1000)

    def accept(self):
        self.steps, self.runs = [], []
        return self._attempt(Targets(0, self.nodes))

    def retest(self):
        attempt = self.runs[-1].attempt + 1
        return self._attempt(targets_of_retest(attempt, self._judge(), self.nodes))

    def judgement(self):
        return self._judge().judgement()

    def topology(self):
        return Topology.parse(self.text if self.has_topology else "")

    def _judge(self, previous=None):
        evidence = Evidence(
            self.level, self.nodes, self.topology(), self.runs, self.devices, paths=self.paths
        )
        return Judge(evidence, self.rules, previous)

    def _attempt(self, targets):
        judge = None
        while step := next_step(judge := self._judge(judge), targets, self.unavailable):
            together = [node for group in step.groups for node in group]
            stage = next(item for item in judge.stages if item.name == step.stage)
            jobs = []
            for nodes in step.groups:
                earlier = judge.earlier(stage, nodes)
                pair_s = max(earlier.pair_seconds, 2) if self.level == "quick" else 16
                params = PARAMS | {"known_gb_per_s": earlier.rail_rate, "pair_seconds": pair_s}
                if step.stage == "storage":
                    params |= {"path": ":".join(self.paths), "meeting_size": len(together)}
                jobs.append(self.job(step.stage, nodes, params, together))
            jobs.append(JobEvidence(None, skipped=step.skipped))
            self.steps.append(step)
            self.runs.append(
                StageRun(step.stage, targets.attempt, step.subjects, step.partners, jobs)
            )
        return judge.judgement()

    def job(self, stage, nodes, params, together):
        """Return what a stage's job reports. `together` are the nodes of the step's jobs."""
        number = next(self._ids)
        job = JobEvidence(str(number), list(nodes), self.devices, params, number, number)
        is_shared = stage in ("fabric", "fabric-burn-in", "collectives", "scaling")
        if hung := [node for node in nodes if self.hangs_in.get(node) == stage]:
            if len(nodes) == 1:
                job.lost = {nodes[0]: "it hung"}
            elif is_shared:
                job.problem = "all ranks are waiting for a transfer"
                self.hangs_in |= dict.fromkeys(hung, "nodes")
            return job
        if is_shared and any(
            _within(path, nodes) for path in self.cut | self.frames | self.dead_paths
        ):
            job.problem = "NCCL error: remote process exited or there was a network error"
            return job
        if stage.startswith("fabric"):
            self._test_fabric(nodes, params, job)
        elif stage == "collectives":
            self._test_collectives(nodes, params, job)
        elif stage == "storage" and nodes[:1] == together[:1]:
            self.storage.test(together, params, self.devices, job)
        elif stage == "scaling":
            rate = (
                9600
                * min(self._share(("training", node)) for node in nodes)
                * self._share(("scaling",))
            )
            labels = {**LLAMA_8B, "ranks": self.devices * len(nodes)}
            job.measurements.append(
                Measurement("training", rate, "tokens/s/device", "higher", labels)
            )
        for node in nodes:
            if stage == "nodes":
                self._test_node(node, params, job)
            elif stage == "reach":
                self._probe(node, together, job)
            elif stage == "burn-in":
                self._burn_in(node, params, job)
            elif stage == "training":
                self._measure(
                    job, "training", 10_000, {**LLAMA_8B, "ranks": self.devices}, node=node
                )
            if self.wrong_in.get(node) == stage:
                message = f"{node} cuda:1: 1 wrong answer(s) in the {stage} stage."
                fields = (
                    "fail",
                    "device",
                    [node],
                    None,
                    "wrong_answer",
                    None,
                    None,
                    None,
                    message,
                    None,
                )
                job.findings.append(Finding(*fields, kind="wrong_answer"))
        if is_shared and self.crashes and self.crashes.pop(0):
            job.problem = "rank 3 raised RuntimeError"
        else:
            job.finished = list(nodes)
        return job

    def _device_names(self):
        return [
            f"{'cpu' if self.rules.on_cpu else 'cuda'}:{index}" for index in range(self.devices)
        ]

    def _test_node(self, node, params, job):
        facts = {"devices": str(self.devices), "kernel": "6.8.0", "ports up": str(self.devices)}
        facts |= {"total port rate (Gb/s)": str(400 * self.devices), "MTU of ib0": "4092"}
        facts |= {"addresses": f"ib0 address-of-{node}"}
        job.notes.append(Note("inventory", node, None, facts | self.facts.get(node, {})))
        job.notes.append(Note("unread", node, None, self.unread.get(node, {})))
        copy = {"bytes": params["copy_mb"] * 2**20}
        for device in self._device_names():
            facts = {
                "device": H100,
                "UUID": f"GPU-{node}-{device[5:]}",
                "NVLinks up": "18",
                "driver": "570.86.10",
            }
            facts |= self.facts.get((node, device), {})
            answer = {"method": H100, "digest": self.digests.get((node, device), "1-2")}
            job.notes += [
                Note("inventory", node, device, facts),
                Note("answer", node, device, answer),
            ]
            for check, rate in OF_DEVICE.items():
                labels = (
                    {"size": params["matmul_size"], "dtype": "bf16"} if check == "matmul" else copy
                )
                self._measure(job, check, rate, labels, node=node, device=device)
                is_hot = (check, node, device) in self.slow
                conditions = {
                    "SM clock": "1260 MHz" if is_hot else "1755 MHz",
                    "temperature": "88 °C" if is_hot else "64 °C",
                    "throttled by": "thermal slow-down" if is_hot else "power cap",
                    "new errors": "none",
                }
                job.notes.append(Note(check, node, device, conditions))
        if self.devices > 1:
            labels = {"bytes": params["all_reduce_mb"] * 2**20, "ranks": self.devices}
            self._measure(job, "node_all_reduce", 466, labels, node=node)
        for check, rate in OF_STORAGE.items():
            self._measure(job, check, rate, {"bytes": params["storage_mb"] * 2**20}, node=node)

    def _burn_in(self, node, params, job):
        """A device keeps the speed that it had when it was cold, unless it is slow when hot."""
        for device in self._device_names():
            cold = self._share(("matmul", node, device)) * self._own_share(("matmul", node, device))
            rate = (
                730
                * cold
                * self._share(("burn_in", node, device))
                * jitter(self._rng, *self._noise)
            )
            labels = {
                "size": params["matmul_size"],
                "dtype": "bf16",
                "node": node,
                "device": device,
            }
            job.measurements.append(Measurement("burn_in", rate, "TFLOPS", "higher", labels))

    def _probe(self, node, together, job):
        place = together.index(node)
        peers = [together[(place + step) % len(together)] for step in probe_offsets(len(together))]

        def having(paths):
            return [peer for peer in peers if any(_within(path, (node, peer)) for path in paths)]

        silent = having(self.cut)
        small_only = [peer for peer in having(self.frames) if peer not in silent]
        reached = {peer: 300 for peer in peers if peer not in (*silent, *small_only)}
        lost = {
            peer: sum(self._rng.random() < 0.04 for _ in range(300)) for peer in having(self.lossy)
        }
        lost = {peer: count for peer, count in lost.items() if peer in reached}
        job.probes.append(Probes(node, reached, lost, small_only, silent))

    def _test_fabric(self, nodes, params, job):
        rails = min(params["rails"] or self.devices, self.devices)
        # Each port keeps its own rate from job to job, and the noise does not repeat.
        rng = random.Random(self._seed)
        network = Network(
            self.text, slow=self.links, flaps=self.flaps, rng=rng, **self._network_options
        )
        rng.seed(self._rng.random())
        network.clock_s += rng.uniform(0, 100)
        network.rails = rails
        fabric = network.test(
            nodes,
            self.topology(),
            params["pair_seconds"],
            max(params["soak_seconds"], params["pair_seconds"]),
            known_rate=params["known_gb_per_s"],
            tolerance=self.rules.tolerance.get("pair_bandwidth"),
            on_cpu=self.rules.on_cpu,
        )
        job.transfers = fabric.transfers
        for node, rail in itertools.product(nodes, range(rails)):
            facts = {"port": f"mlx5_{rail}", LINE_RATE: "400"}
            job.notes.append(Note("pair_bandwidth", node, f"rail {rail}", facts))
        for node, peer in itertools.chain(*ring_rounds(fabric)):
            labels = {"node": node, "peer": peer}
            share = min(self._share((LATENCY, end)) for end in (node, peer))
            latency = 25 / share * jitter(self._rng, 0.05)
            job.measurements.append(Measurement(LATENCY, latency, "µs", "lower", labels))
            if rails > 1:
                rate = 45 * min(self._share((CROSS_RAIL, end)) for end in (node, peer))
                job.measurements.append(Measurement(CROSS_RAIL, rate, "GB/s", "higher", labels))

    def _test_collectives(self, nodes, params, job):
        wide = self._share(("wide",)) if 2 * len(nodes) > len(self.nodes) else 1
        size = params["collective_mb"] * 2**20
        for name, rate in OF_CLUSTER.items():
            rate *= wide * (1 if name == "all_to_all" else self.devices / 8)
            self._measure(job, name, rate, {"bytes": size})
            self._measure(job, name + MID_SIZE, rate / 2, {"bytes": size // 32})

    def _share(self, part):
        share = self.slow.get(part, self.slow.get(part[0], 1))
        if isinstance(share, list):
            return share.pop(0) if len(share) > 1 else share[0]
        return share

    def _own_share(self, part):
        """A part keeps its own speed from job to job, so that a repeat cannot average it away."""
        if part not in self._own:
            self._own[part] = self._rng.gauss(1, self._spread)
        return self._own[part]

    def _measure(self, job, check, rate, labels, **place):
        part = (check, *place.values())
        value = rate * self._share(part) * self._own_share(part) * jitter(self._rng, *self._noise)
        job.measurements.append(
            Measurement(check, value, CRITERIA[check].unit, "higher", {**labels, **place})
        )


def _within(path, nodes):
    """Whether these nodes use a path, which is a node's name or a pair of them."""
    return path in nodes if isinstance(path, str) else all(node in nodes for node in path)


def faulty(cluster=None, **faults):
    cluster = cluster or Simulation()
    vars(cluster).update(faults)
    return cluster
