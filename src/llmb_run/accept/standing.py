"""Where each partition, node and switch stands, after all the acceptances that have covered it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from llmb_run.accept.model import NodeVerdict, Verdict


@dataclass(frozen=True)
class Standing:
    """A verdict, and when it was given, in seconds since the epoch."""

    verdict: Verdict | NodeVerdict
    finished_at: float


@dataclass
class Standings:
    """The latest verdicts by name. Attempts are added the oldest first."""

    partitions: dict[str, Standing] = field(default_factory=dict)
    nodes: dict[str, Standing] = field(default_factory=dict)
    switches: dict[str, Standing] = field(default_factory=dict)
    # How many attempts have a verdict that could not be read.
    unreadable: int = 0

    def add(
        self,
        partition: str,
        standing: Standing,
        nodes: Mapping[str, NodeVerdict],
        switches: Mapping[str, NodeVerdict],
    ) -> None:
        """Take in an attempt. A failed part is often drained, and stays failed while untested."""
        self.partitions[partition] = standing
        for known, verdicts in ((self.nodes, nodes), (self.switches, switches)):
            for name, verdict in verdicts.items():
                has_failed = name in known and known[name].verdict == "fail"
                if not (has_failed and verdict == "untested"):
                    known[name] = Standing(verdict, standing.finished_at)

    def add_unreadable(self) -> None:
        """Take in an attempt that may have failed anything, so that no earlier pass holds."""
        self.unreadable += 1
        _withdraw_passes(self.partitions, "inconclusive")
        _withdraw_passes(self.nodes, "untested")
        _withdraw_passes(self.switches, "untested")


def _withdraw_passes(known: dict[str, Standing], instead: Verdict | NodeVerdict) -> None:
    for name, standing in known.items():
        if standing.verdict == "pass":
            known[name] = Standing(instead, standing.finished_at)
