"""The tree of switches and nodes, parsed from `scontrol show topology`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from llmb_run.topology.hostlist import compress, expand, in_order


@dataclass(frozen=True)
class Topology:
    """A tree of switches. A block counts as a leaf switch, and an empty tree as no topology."""

    leaf_of: dict[str, str] = field(default_factory=dict)
    # A switch at the top has no entry.
    parent_of: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> "Topology":
        """Parse a tree or block topology. Semicolons count as line breaks."""
        leaf_of: dict[str, str] = {}
        parent_of: dict[str, str] = {}
        for line in re.split(r"[\n;]", text):
            keys = {key.lower(): value for key, value in re.findall(r"(\w+)=(\S+)", line)}
            name = keys.get("switchname") or keys.get("blockname")
            if name is None:
                continue
            # A node or switch that is listed under several switches belongs to the first.
            if "switches" in keys:
                for child in expand(keys["switches"]):
                    if child not in _upwards(name, parent_of):
                        parent_of.setdefault(child, name)
            elif keys.get("nodes", "(null)") != "(null)":
                for node in expand(keys["nodes"]):
                    leaf_of.setdefault(node, name)
        return cls(leaf_of, parent_of)

    def as_text(self) -> str:
        """Return the topology as one line that `parse` can read."""
        lines = [
            f"SwitchName={name} {key}={compress(children)}"
            for key, owners in (("Nodes", self.leaf_of), ("Switches", self.parent_of))
            for name, children in _inverted(owners).items()
        ]
        return ";".join(lines)

    def of(self, nodes: Iterable[str]) -> "Topology":
        """Return the part of the tree above these nodes."""
        leaf_of = {node: self.leaf_of[node] for node in nodes if node in self.leaf_of}
        used = {name for leaf in set(leaf_of.values()) for name in _upwards(leaf, self.parent_of)}
        parent_of = {name: parent for name, parent in self.parent_of.items() if name in used}
        return Topology(leaf_of, parent_of)

    def above(self, node: str) -> list[str]:
        """Return a node's switches, from its leaf upwards."""
        leaf = self.leaf_of.get(node)
        return _upwards(leaf, self.parent_of) if leaf else []

    def by_leaf(self, nodes: Iterable[str]) -> dict[str | None, list[str]]:
        """Group the nodes by leaf, in order. Nodes that are not in the tree go under None."""
        groups: dict[str | None, list[str]] = {}
        for node in in_order(nodes):
            groups.setdefault(self.leaf_of.get(node), []).append(node)
        return groups

    def by_uplink(self, nodes: Iterable[str]) -> dict[str, list[str]]:
        """Return the nodes behind each switch, omitting switches that have all of them."""
        placed = [node for node in in_order(nodes) if node in self.leaf_of]
        behind: dict[str, list[str]] = {}
        for node in placed:
            for switch in self.above(node):
                behind.setdefault(switch, []).append(node)
        return {name: group for name, group in behind.items() if len(group) < len(placed)}


def _upwards(switch: str, parent_of: dict[str, str]) -> list[str]:
    chain = [switch]
    while chain[-1] in parent_of:
        chain.append(parent_of[chain[-1]])
    return chain


def _inverted(owners: dict[str, str]) -> dict[str, list[str]]:
    children: dict[str, list[str]] = {}
    for child, owner in owners.items():
        children.setdefault(owner, []).append(child)
    return children
