"""The nodes that jobs can be sent to by name."""

from dataclasses import dataclass, field

# How the reason begins why a node that runs other jobs cannot be had.
BUSY = "busy"
DOWN = "down"


@dataclass(frozen=True)
class NodePool:
    """A partition, or one machine, as it is now."""

    name: str | None
    nodes: list[str]
    # By node, why it would take no job now, such as `drained: bad DIMM`.
    unavailable: dict[str, str] = field(default_factory=dict)
