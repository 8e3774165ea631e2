"""The faults that `accept` has measured, and what it takes to clear one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from llmb_run.contract.records.measurement import Finding


class Subject(NamedTuple):
    """The part that a requirement is about."""

    kind: Literal["node", "pair", "switch", "cluster"]
    # A pair's nodes are separated by a comma. For the cluster, it may be a file system's path.
    name: str = ""
    # A node's device, rail, path or fact.
    unit: str = ""

    @classmethod
    def pair(cls, first: str, second: str) -> "Subject":
        return cls("pair", ",".join(sorted((first, second))))

    @property
    def nodes(self) -> list[str]:
        return self.name.split(",") if self.kind in ("node", "pair") else []

    @property
    def path(self) -> str | None:
        return next((text for text in (self.name, self.unit) if text.startswith("/")), None)

    @property
    def label(self) -> str:
        return f"{self.name} {self.unit}".strip()


CLUSTER = Subject("cluster")


@dataclass(frozen=True)
class Scope:
    """How strong a test is: the nodes that took part together, and its sizes and lengths."""

    nodes: frozenset[str] = frozenset()
    sizes: Mapping[str, float] = field(default_factory=dict)
    # For a requirement that any large enough set of nodes meets.
    min_nodes: int = 0

    def covers(self, other: "Scope") -> bool:
        return self is other or (
            self.nodes >= other.nodes
            and len(self.nodes) >= other.min_nodes
            and all(self.sizes.get(name, 0) >= size for name, size in other.sizes.items())
        )


@dataclass(frozen=True, kw_only=True)
class AcceptFinding(Finding):
    """A finding of `accept`, with what it takes to check it."""

    stage: str = ""
    job_id: str | None = None
    time: str | None = None
    # The limit that `measured` broke, and where that limit comes from.
    limit: float | None = None
    limit_source: str | None = None
    partners: list[str] = field(default_factory=list)
    # The file system that it is about.
    path: str | None = None
    # The ids by which a vendor knows the part, such as a GPU's UUID.
    hardware: dict[str, str] = field(default_factory=dict)
    # For an unsteady part: its rate in equal intervals, over `course_s` seconds.
    course: list[float] = field(default_factory=list)
    course_s: float = 0
    reproduce: str | None = None
    # The vendor's command that would confirm it.
    confirm: str | None = None

    def with_command(self) -> str:
        """Return the finding as one line, with the vendor's command on a second."""
        text = self.describe(self.job_id)
        return f"{text}\nTo confirm: {self.confirm}" if self.confirm else text


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A requirement that was not met. Only a test that is at least as strong clears it."""

    stage: str
    check: str
    subject: Subject
    finding: AcceptFinding
    # When its job ended, in seconds since the epoch.
    time: float
    # The scope of the test that found it. The nodes are a host list.
    nodes: str = ""
    sizes: dict[str, float] = field(default_factory=dict)
    # The speed that a later test must reach, and whether that came from the part's peers.
    speed: float | None = None
    is_from_peers: bool = False
    # How many good tests in a row it takes. A part that is bad only at times needs several.
    runs: int = 1
    # True if the part may be healthy, but that has not been shown. It is then untested.
    is_doubt: bool = False
    # The acceptance that found it. Empty until it is stored.
    acceptance: str = ""

    @property
    def key(self) -> str:
        return f"{self.stage} {self.check} {self.subject.label} {self.time}"
