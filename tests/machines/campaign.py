"""Every kind of fault that a machine can have, with what a right verdict says of it."""

import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

from llmb_run.topology.hostlist import compress
from machines import kernels
from machines.machine import Machine
from machines.machine_site import MachineSite

_COPIES = ("memory_bandwidth", "host_to_device", "device_to_host")
_FATAL_XIDS = (48, 74, 79, 95, 119, 143, 149, 154)


@dataclass(frozen=True)
class Planted:
    """A fault. A finding names it if it has one of these parts, and all these words."""

    kind: str
    fault: str
    parts: tuple
    words: tuple
    # The nodes that have the fault. If `is_theirs`, they must fail; no other node may.
    nodes: tuple = ()
    is_theirs: bool = True
    switch: str | None = None
    level: str = "quick"


@dataclass(frozen=True)
class Outcome:
    machine: str
    planted: Planted
    verdict: dict

    @property
    def faults(self):
        return [item for item in self.verdict["findings"] if item["severity"] == "fail"]

    @property
    def has_passed(self):
        return self.verdict["verdict"] == "pass"

    @property
    def blamed(self):
        """The healthy parts that the verdict has failed or named."""
        planted = self.planted
        nodes = {node for node, given in self.verdict["nodes"].items() if given == "fail"}
        nodes.update(node for item in self.faults for node in item["nodes"])
        blamed = nodes.difference(planted.nodes if planted.is_theirs else ())
        blamed |= {item["switch"] for item in self.faults} - {None, planted.switch}
        # A fault of a node must not be laid on the fabric as well, nor one of the fabric on a host.
        blamed |= {item["part"] for item in self.faults} - set(planted.parts)
        return sorted(blamed)

    @property
    def is_named(self):
        planted = self.planted
        if planted.kind == "node down":  # it cannot be tested, which is not a failure
            return any(item["nodes"] == list(planted.nodes) for item in self.verdict["findings"])
        return any(
            item["part"] in planted.parts
            and all(word in f"{item['check']} {item['message']}" for word in planted.words)
            and (item["nodes"] == list(planted.nodes) or len(planted.nodes) != 1)
            for item in self.faults
        )


def try_fault(name, planted, seed):
    with tempfile.TemporaryDirectory() as folder:
        faults = [planted.fault] if planted.fault else []
        site = MachineSite(Path(folder), Machine(name, faults=faults), seed)
        return Outcome(name, planted, site.accept(f"--level {planted.level}"))


def faults_of(name, seed):
    """Return one fault of each kind, at a place and of a depth that the seed chooses."""
    machine = Machine(name)
    rng = random.Random(f"{name} {seed}")
    faults = [*_of_a_node(machine, rng), *_of_all_nodes(machine, rng)]
    if len(machine.nodes) > 1:
        faults += [*_of_a_link(machine, rng), *_of_the_fabric(machine, rng)]
    if len(machine.groups()) > 1:
        faults += _of_a_switch(machine, rng)
    return faults


def _share(rng, lowest, highest):
    return round(rng.uniform(lowest, highest), 2)


def _of_a_node(machine, rng):
    def pick():
        node = rng.choice(list(machine.nodes.values()))
        return node, rng.randrange(len(node.gpus))

    def of_gpu(kind, what, word):
        node, gpu = pick()
        words = (f"cuda:{gpu}", word) if word else ()
        return Planted(kind, f"{node.name}/gpu{gpu}:{what}", ("device",), words, (node.name,))

    yield of_gpu("GPU's matmul", f"matmul={_share(rng, 0.5, 0.85)}", "Matmul")
    for check in _COPIES:
        yield of_gpu(f"GPU's {check}", f"{check}={_share(rng, 0.4, 0.8)}", " is at ")
    yield of_gpu("GPU missing", "down", "")
    yield of_gpu("GPU hung", "dead", "timed out")
    node, _ = pick()
    own = (node.name,)
    if "NVIDIA" in node.kind["gpu"]["name"]:
        code = rng.choice(_FATAL_XIDS)
        yield of_gpu("Xid", f"xid={code}", f"Xid {code}")
    has_peers = len(machine.nodes) > 1
    fault = f"{node.name}:node_all_reduce={_share(rng, 0.4, 0.8)}"
    yield Planted("node's all-reduce", fault, ("host",), ("All-reduce",), own)
    fault = (
        f"{node.name}:training={_share(rng, 0.5, 0.85) if has_peers else _share(rng, 0.2, 0.35)}"
    )
    yield Planted("node's training", fault, ("host",), ("Training",), own, level="standard")
    linked = [item.name for item in machine.nodes.values() if item.kind["gpu"].get("nvlinks", 1)]
    name = rng.choice(linked)
    yield Planted("node's NVLink", f"{name}:no-nvlink", ("device", "host"), (), (name,))
    if has_peers:
        yield Planted("node down", f"{node.name}:down", (), (), own)
        fault = f"{node.name}:storage_read={_share(rng, 0.01, 0.08)}"
        yield Planted("node's storage", fault, ("storage",), ("storage",), own)
        check = rng.choice(["storage_write_alone", "storage_read_alone"])
        fault = f"{node.name}:{check}={_share(rng, 0.2, 0.7)}"
        yield Planted("node's mount", fault, ("storage",), ("one node",), own, level="standard")


def _of_all_nodes(machine, rng):
    """No peer shows these, so they must be deep enough to miss a reference."""
    nodes = tuple(machine.nodes)
    for check in ("matmul", *_COPIES):
        fault = f"all:{check}={_share(rng, 0.3, 0.45)}"
        yield Planted(f"all GPUs' {check}", fault, ("device",), (check,), nodes)
    has_nvlink = all(node.kind["gpu"].get("nvlinks", 1) for node in machine.nodes.values())
    share = _share(rng, 0.3, 0.6) if has_nvlink else _share(rng, 0.05, 0.1)
    fault = f"all:node_all_reduce={share}"
    yield Planted("all nodes' all-reduce", fault, ("host",), ("node_all_reduce",), nodes)
    if has_nvlink and not kernels.is_in_rack(machine.nodes["n1"]):
        yield Planted("all nodes' NVLink", "all:no-nvlink", ("host", "device"), (), nodes)


def _of_a_link(machine, rng):
    def of_rail(kind, what):
        node = rng.choice(list(machine.nodes.values()))
        rail = rng.randrange(len(node.rails))
        fault = f"{node.name}/rail{rail}:{what}"
        is_missing = what == "down" and node.ports[node.rails[rail][0]]["driver"] == "efa"
        word = f"GPU {rail}" if is_missing else node.rails[rail][0]
        return Planted(kind, fault, ("link",), (word,), (node.name,))

    yield of_rail("port slow", f"pair_bandwidth={_share(rng, 0.3, 0.8)}")
    yield of_rail("port down", "down")
    yield of_rail("port dead", "dead")
    if _has_verbs(machine):  # only these count the losses of their link
        yield of_rail("port flapping", "flap")
    name = rng.choice(list(machine.nodes))
    fault = f"{name}:pair_latency={_share(rng, 0.1, 0.3)}"
    yield Planted("node's latency", fault, ("link",), ("latency",), (name,))
    if len(machine.nodes[name].rails) > 1:
        fault = f"{name}:cross_rail_bandwidth={_share(rng, 0.1, 0.4)}"
        yield Planted("node across rails", fault, ("link",), ("across rails",), (name,))
    yield Planted("node on sockets", f"{name}:sockets", ("host",), ("sockets",), (name,))
    fault = f"{name}:no-gdr"
    yield Planted("node without GPUDirect", fault, ("host", "link"), ("GPUDirect",), (name,))


def _of_the_fabric(machine, rng):
    first = machine.nodes["n1"]
    rail = rng.randrange(len(first.rails))
    port = first.rails[rail][0]

    def shared(kind, fault, parts, *words, level="quick"):
        return Planted(kind, fault, parts, words, is_theirs=False, level=level)

    is_efa = first.ports[port]["driver"] == "efa"
    word = f"GPU {rail}" if is_efa else port
    yield shared("rail down", f"all/rail{rail}:down", ("switch",), "rail_down", word)
    yield shared("rail dead", f"all/rail{rail}:dead", ("switch",), port)
    if len(first.rails) > 1:
        fault = f"all/rail{rail}:pair_bandwidth={_share(rng, 0.3, 0.8)}"
        yield shared("rail slow", fault, ("switch",), port)
    fault = f"all:pair_bandwidth={_share(rng, 0.3, 0.7)}"
    yield Planted("all ports slow", fault, ("link",), ("pair_bandwidth",), tuple(machine.nodes))
    yield shared("sockets", "all:sockets", ("host",), "sockets")
    yield shared("no GPUDirect", "all:no-gdr", ("host",), "GPUDirect")
    fault = f"all:all_reduce={_share(rng, 0.2, 0.45)}"
    yield shared("all-reduce across nodes", fault, ("switch",), "All-reduce across")
    fault = f"all:weak_scaling={_share(rng, 0.1, 0.3)}"
    yield shared("weak scaling", fault, ("switch",), "scaling", level="standard")


def _of_a_switch(machine, rng):
    leaves = machine.leaves()
    leaf = rng.choice(list(leaves))
    _, group, rail = leaves[leaf]
    nodes = machine.groups()[group]
    # Slurm does not say which of a node's leaves a rail goes to, so the port stands for it.
    words = (leaf,) if rail is None else (machine.nodes["n1"].rails[rail][0], compress(nodes))

    def of_leaf(kind, what, own_words=words):
        return Planted(kind, f"{leaf}:{what}", ("switch",), own_words, is_theirs=False, switch=leaf)

    if machine.has_blocks:
        yield of_leaf("rack without NVLink", "no-nvlink", ("NVLink", compress(nodes)))
        yield of_leaf(
            "rack's NVLink slow",
            f"nvlink_all_reduce={_share(rng, 0.4, 0.8)}",
            ("NVLink", compress(nodes)),
        )
        return
    yield of_leaf("leaf's ports slow", f"pair_bandwidth={_share(rng, 0.3, 0.8)}")
    yield of_leaf("leaf's uplink slow", f"uplink_bandwidth={_share(rng, 0.3, 0.7)}")
    yield of_leaf("leaf down", "down", (compress(nodes),))
    yield of_leaf("leaf dead", "dead", (compress(nodes),))


def _has_verbs(machine):
    node = machine.nodes["n1"]
    return node.ports[node.rails[0][0]]["driver"] == "mlx5_core"
