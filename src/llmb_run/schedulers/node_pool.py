"""The nodes that jobs can be sent to by name."""

from dataclasses import dataclass, field
from typing import Literal

UnavailableKind = Literal["busy", "drained", "down", "reserved", "other"]


@dataclass(frozen=True)
class Unavailable:
    """Why a node cannot run a job. Code decides by the kind; the detail is for people."""

    kind: UnavailableKind
    detail: str = ""

    def __str__(self) -> str:
        if self.kind == "other":
            return self.detail
        return f"{self.kind}: {self.detail}" if self.detail else self.kind


@dataclass(frozen=True)
class NodePool:
    """A partition, or one machine, as it is now."""

    name: str | None
    nodes: list[str]
    # The nodes that cannot run a job now.
    unavailable: dict[str, Unavailable] = field(default_factory=dict)
