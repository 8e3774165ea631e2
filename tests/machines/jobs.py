"""Runs an acceptance's jobs on a simulated machine, with the product's own readers."""

import contextlib
import itertools
import os
import random
import uuid
from functools import partial
from unittest import mock

from llmb_run.accept.evidence import JobEvidence
from llmb_run.checks.node.check import NodeCheck
from llmb_run.checks.pairs import Pairs
from llmb_run.checks.readers import ports, sysfs
from llmb_run.checks.readers.rails import NodeRails, senders_of
from llmb_run.contract.errors import UserError
from llmb_run.contract.records.measurement import Measurement, Probes
from llmb_run.schedulers.base import Unavailable
from llmb_run.topology.criteria import COLLECTIVES, CROSS_RAIL, LATENCY, MID_SIZE
from llmb_run.topology.hostlist import compress
from llmb_run.topology.probing import probe_offsets
from llmb_run.topology.rounds import ring_rounds
from llmb_run.topology.tree import Topology
from machines import file_tree, kernels
from machines.vendor_libraries import gpu_libraries, logged, xid_line
from support.fabrics import Network
from support.reporting import Kept
from support.storage import FileSystems

_NCCL_ERROR = "NCCL error: remote process exited or there was a network error"


class MachineJobs:
    """The cluster behind an AcceptingSlurm, which sets `spec` and `environment` for each job."""

    has_topology = True

    def __init__(self, machine, scratch, seed=0):
        self.machine = machine
        self.nodes = list(machine.nodes)
        self.devices = len(machine.nodes["n1"].gpus)
        self.text = machine.topology()
        self.spec, self.environment = None, {}
        self._scratch, self._seed = scratch, seed
        self._speeds = kernels.Speeds(machine, seed)
        self._storage = FileSystems(lambda check, name: machine.nodes[name].share(check), seed)
        self._ids = itertools.count(1)

    @property
    def unavailable(self):
        down = [name for name, node in self.machine.nodes.items() if "down" in node.states]
        return dict.fromkeys(down, Unavailable("down", "Not responding"))

    def job(self, stage, names, params, together):
        job = JobEvidence(str(next(self._ids)), list(names))
        nodes = [self.machine.nodes[name] for name in names]
        if stage in ("nodes", "burn-in"):
            for node in nodes:
                self._check_node(node, job)
        elif stage == "reach":
            job.probes = [_probes(name, together) for name in names]
        elif stage == "storage":
            if names[:1] == together[:1]:
                self._storage.test(together, params, self.devices, job)
        elif len(nodes) > 1 and self._breaks(nodes):
            job.problem = _NCCL_ERROR
        elif stage == "fabric":
            self._test_fabric(nodes, params, job)
        elif stage == "collectives":
            self._test_collectives(nodes, params, job)
        else:
            self._train(nodes, job)
        job.finished = [] if job.problem else list(names)
        return job

    @contextlib.contextmanager
    def on(self, node):
        """Make this process see a node's files and variables. Yields the root of its files."""
        root = self._scratch / uuid.uuid5(uuid.NAMESPACE_OID, file_tree.what_differs(node)).hex
        if not root.exists():
            file_tree.write_tree(root, node)
        with (
            mock.patch.object(sysfs, "ROOT", root),
            mock.patch.dict(os.environ, self.environment | node.environment, clear=True),
        ):
            yield root

    def gpus_of(self, node):
        """Return what the vendor's library answers for each GPU that is there."""
        usual = {key: value for key, value in node.kind["gpu"].items() if key != "link"}
        generation, lanes = node.kind["gpu"]["link"].split(".0 x")
        usual |= {"pcie_generation": int(generation)}
        usual |= dict.fromkeys(("pcie_lanes", "max_pcie_lanes"), int(lanes))
        is_cut = "no-nvlink" in node.states
        if kernels.is_in_rack(node):
            rack = str(uuid.uuid5(uuid.NAMESPACE_OID, f"rack{node.group}"))
            usual["fabric"] = {"cluster_uuid": rack, "clique_id": 32766}
            # A whole rack can lose its NVLink with no sign but its speed.
            others = [self.machine.nodes[name] for name in self.machine.groups()[node.group]]
            if is_cut and not all("no-nvlink" in other.states for other in others):
                usual["fabric"] = {"state": "in progress"}
        elif is_cut and "AMD" in usual["name"]:
            usual |= {"xgmi_links": 0, "xgmi_links_down": 7}
        elif is_cut:
            usual |= {"nvlinks": 0, "nvlinks_down": usual["nvlinks"]}
        prefix = "" if "AMD" in usual["name"] else "GPU-"
        return [
            usual
            | {
                "pci_address": address,
                "uuid": f"{prefix}{uuid.uuid5(uuid.NAMESPACE_OID, node.name + address)}",
            }
            for gpu, address in enumerate(node.gpus)
            if gpu not in node.gpus_missing
        ]

    def _check_node(self, node, job):
        session = Kept(node.name)
        session.spec, session.node_count, session.run_dir = self.spec, len(job.nodes), None
        gpus = self.gpus_of(node)
        log = [
            *map(logged, node.kind.get("kernel_log", ())),
            *itertools.starmap(xid_line, node.xids),
        ]
        is_burn_in = bool(self.spec.params["burn_in_s"])
        clock = itertools.count(step=self.spec.params["burn_in_s"] / 10)
        with (
            self.on(node),
            gpu_libraries(self.spec.hardware.vendor, gpus, log),
            mock.patch("llmb_run.checks.gpus.health._SAMPLE_INTERVAL_S", 0.001),
            mock.patch.multiple(
                "llmb_run.checks.node.check",
                Workers=partial(kernels.ModelledWorkers, self._speeds, node, gpus, is_burn_in),
                measure_storage=partial(self._measure_storage, node),
                time=mock.Mock(monotonic=clock.__next__),
                print=mock.Mock(),
                create=True,
            ),
            mock.patch("llmb_run.checks.readers.interfaces.read_interfaces", list),
        ):
            try:
                NodeCheck(session).run()
            except UserError as error:
                session.flag("completion", f"{node.name}: {error}")
        _keep(session, job)

    def _measure_storage(self, node, folder, megabytes, session):
        for check, rate in (("storage_write", 1.2), ("storage_read", 2.5)):
            value = self._speeds.noisy(rate * node.share(check))
            session.measure(check, value, "GB/s", "higher", bytes=megabytes * 2**20)

    def _breaks(self, nodes):
        """Whether a job over these nodes fails, which leaves its mark on the ports' counters."""
        if len({bool(kernels.uses_sockets(node)) for node in nodes}) > 1:
            return True
        if kernels.uses_sockets(nodes[0]):
            return False
        dead = {port for node in nodes for port in node.ports_dead}
        for node in nodes:
            # The sender times out, whichever end is at fault.
            for port in dead.intersection(node.ports):
                _count(node, port, file_tree.time_out_counter(node.ports[port]))
            for port in node.ports_flapping:
                _count(node, port, file_tree.LINK_DOWNED)
        return bool(dead) or any(node.ports_flapping for node in nodes)

    def _test_fabric(self, nodes, params, job):
        rails = {node.name: self._find_rails(node, params) for node in nodes}
        proposals = {name: list(own.rails) for name, own in rails.items()}
        senders = senders_of(proposals, self.devices, params["rails"])
        with self.on(nodes[0]), mock.patch("llmb_run.checks.pairs.NcclLog"):
            type("Job", (Pairs,), {}).prepare(self.spec)
            bypasses_ports = kernels.is_in_rack(nodes[0]) and os.environ["NCCL_MNNVL_ENABLE"] != "0"
        shares = {
            (node.name, rail): 700
            if bypasses_ports
            else self._speeds.of_gpus_ports(node, gpu, senders[node.name])
            for node in nodes
            for rail, gpu in enumerate(senders[node.name])
        }
        count = len(senders[nodes[0].name])
        full_rate = max(node.speed("pair_bandwidth") for node in nodes)
        for group, rail in itertools.product(self.machine.groups(), range(count)):
            uplinks = self.machine.uplinks
            share = uplinks.get((group, rail), uplinks.get((group, None), 1))
            shares[f"group{group}", rail] = share * full_rate
        rng = random.Random(self._seed)
        network = Network(self._wiring(), count, 1, shares, kernels.SPREAD, kernels.NOISE, rng=rng)
        rng.seed(job.job_id)
        fabric = network.test(
            job.nodes,
            Topology.parse(params["topology"]),
            params["pair_seconds"],
            max(params["soak_seconds"], params["pair_seconds"]),
            known_rate=params["known_gb_per_s"],
            tolerance=params["pair_tolerance"] or None,
        )
        job.transfers = fabric.transfers
        for pair in itertools.chain(*ring_rounds(fabric)):
            self._measure_pair(pair, shares, count, job)
        for node in nodes:
            session = Kept(node.name)
            with self.on(node):
                rises = ports.new_errors(rails[node.name].all_ports, ports.read_ports())
                for rail, gpu in enumerate(senders[node.name]):
                    facts = rails[node.name].facts(gpu, rises) | kernels.transport(node, gpu, True)
                    session.note("pair_bandwidth", facts, f"rail {rail}")
            _keep(session, job)

    def _find_rails(self, node, params):
        size = params["pair_message_mb"] * 2**20
        with self.on(node) as root:
            rails = NodeRails(node.gpus, node.kind["gpu"]["name"])
            used = []
            for gpu in range(self.devices):
                with rails.watching(size) as own:
                    carriers = [] if kernels.uses_sockets(node) else node.carriers(gpu)
                    for port in carriers:
                        file_tree.add_sent(root, node, port, 5 * size // len(carriers))
                used.append(own)
            rails.use_counters(used)
        return rails

    def _wiring(self):
        """Return the real switches, which Slurm may describe in another way or not at all."""
        groups = self.machine.groups()
        lines = [f"SwitchName=group{n} Nodes={compress(names)}" for n, names in groups.items()]
        return "\n".join([*lines, f"SwitchName=spine Switches=group[1-{len(groups)}]"])

    def _measure_pair(self, pair, shares, rails, job):
        labels = dict(zip(("node", "peer"), pair, strict=True))
        ends = [self.machine.nodes[name] for name in pair]
        latency = self._speeds.noisy(25 / min(node.share(LATENCY) for node in ends))
        job.measurements.append(Measurement(LATENCY, latency, "µs", "lower", labels))
        if rails > 1:
            rate = min(shares[name, rail] for name in pair for rail in range(rails))
            rate *= 0.95 * min(node.share(CROSS_RAIL) for node in ends)
            job.measurements.append(Measurement(CROSS_RAIL, rate, "GB/s", "higher", labels))

    def _test_collectives(self, nodes, params, job):
        size = params["collective_mb"] * 2**20
        may_use_nvlink = (self.environment | nodes[0].environment).get("NCCL_MNNVL_ENABLE") != "0"
        for name in COLLECTIVES:
            rate = self._speeds.collective(nodes, name, may_use_nvlink)
            mid = kernels.at_middle_size(name, rate, size // 32, len(nodes) * self.devices)
            mid *= nodes[0].share(name + MID_SIZE)
            job.measurements += [
                Measurement(name, rate, "GB/s", "higher", {"bytes": size}),
                Measurement(name + MID_SIZE, mid, "GB/s", "higher", {"bytes": size // 32}),
            ]

    def _train(self, nodes, job):
        rate = min(
            self._speeds.noisy(node.speed("training") * node.share("training"), node.name, "train")
            for node in nodes
        )
        if len(nodes) > 1:
            rate *= min(node.speed("weak_scaling") * node.share("weak_scaling") for node in nodes)
            rate /= 100
        job.measurements.append(Measurement("training", rate, "tokens/s/device", "higher"))


def _probes(name, together):
    """TCP goes over the management network, which no fault here touches."""
    place = together.index(name)
    peers = [together[(place + step) % len(together)] for step in probe_offsets(len(together))]
    return Probes(name, dict.fromkeys(peers, 300), {}, [], [])


def _count(node, port, counter):
    node.counts[port, counter] = node.counts.get((port, counter), 0) + 1


def _keep(session, job):
    job.measurements += session.measurements
    job.findings += session.findings
    job.notes += session.notes
