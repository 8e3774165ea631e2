"""The base class of a check, and the session through which it reports."""

import os
import sys
from abc import ABC, abstractmethod
from pathlib import Path

from llmb_run.contract.records import host
from llmb_run.contract.records.event_types import FailureKind, RankInfo
from llmb_run.contract.records.events import EventWriter
from llmb_run.contract.records.job_secrets import with_secret_params
from llmb_run.contract.records.measurement import Finding, Measurement, Reporter
from llmb_run.contract.records.observations import Note
from llmb_run.contract.records.spec import JobSpec


class NodeSession(Reporter):
    """One node's session in a check. Reports are stored at once, so they survive a hang."""

    def __init__(self, spec: JobSpec, run_dir: Path, node_rank: int, node_count: int) -> None:
        super().__init__(host.node_name(), spec.secrets)
        self.spec = with_secret_params(spec)
        self.run_dir = run_dir
        self.node_rank = node_rank
        self.node_count = node_count
        self._events = EventWriter(run_dir, "LLMB_ECHO_EVENTS" in os.environ, node_rank)

    def start(self) -> None:
        """Record that this node has started."""
        self.run_dir.mkdir(parents=True, exist_ok=True)
        self._events.append(
            "start",
            ranks=[RankInfo(rank=self.node_rank, host=self.node, device="host", pid=os.getpid())],
            first_step=1,
            max_steps=0,
            planned_world_size=self.node_count,
            versions=host.versions(),
            environment=host.environment(self.spec),
            stand_ins=self.spec.stand_ins,
        )

    def complete(self) -> None:
        """Record that this node is done."""
        self._events.append("end", status="completed")

    def fail(self, reason: str, kind: FailureKind | None = None) -> None:
        """Record why this node could not finish."""
        reason = self.without_secrets(reason)
        print(f"ERROR: {self.node}: {reason}", file=sys.stderr, flush=True)
        self._events.append("end", status="failed", reason=reason, kind=kind)

    def _keep(self, item: Measurement | Finding | Note) -> None:
        self._events.report(item)


class Check(ABC):
    """The base class of a workload whose metadata says `process_group: false`."""

    def __init__(self, session: NodeSession) -> None:
        self.session = session
        self.spec = session.spec

    @abstractmethod
    def run(self) -> None:
        """Run the check on this node, and report with `session.measure` and `session.flag`."""
