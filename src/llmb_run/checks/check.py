"""A check's base class, the session through which it reports, and its script's entry point."""

import argparse
import os
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

from llmb_run.contract.errors import LlmbError
from llmb_run.contract.kinds.check import CheckParams
from llmb_run.contract.records import host
from llmb_run.contract.records.event_types import FailureKind, RankInfo
from llmb_run.contract.records.events import EventWriter
from llmb_run.contract.records.host import hide_secrets_in_output, with_secret_params
from llmb_run.contract.records.measurement import Finding, Measurement, Note, Probes, Reporter
from llmb_run.contract.records.spec import STOP_FILE, JobSpec

_POLL_S = 0.2
_END_LOCK = threading.Lock()


class NodeSession(Reporter):
    """One node's session in a check. Reports are stored at once, so they survive a hang."""

    def __init__(self, spec: JobSpec, run_dir: Path, node_rank: int, node_count: int) -> None:
        super().__init__(host.node_name(), spec.secrets)
        self.spec = with_secret_params(spec)
        self.run_dir = run_dir
        self.node_rank = node_rank
        self.node_count = node_count
        # What must be done however the check ends, unless it is killed.
        self.before_end: list[Callable[[], None]] = []
        self._events = EventWriter(run_dir, "LLMB_ECHO_EVENTS" in os.environ, node_rank)

    def start(self, versions: Mapping[str, str] | None = None) -> None:
        """Record that this node has started, with the `versions` of the check's own tools."""
        self.run_dir.mkdir(parents=True, exist_ok=True)
        self._events.append(
            "start",
            ranks=[RankInfo(rank=self.node_rank, host=self.node, device="host", pid=os.getpid())],
            first_step=1,
            max_steps=0,
            planned_world_size=self.node_count,
            versions={**host.versions(), **(versions or {})},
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

    def report(self, probes: Probes) -> None:
        """Record the results of the reachability test, for `accept` to read."""
        self._events.report(probes)

    def _keep(self, item: Measurement | Finding | Note) -> None:
        self._events.report(item)


class Check(ABC):
    """The base class of a workload whose metadata says `process_group: false`."""

    def __init__(self, session: NodeSession) -> None:
        self.session = session
        self.spec = session.spec

    @classmethod
    def versions(cls, spec: JobSpec) -> dict[str, str]:
        """Return the versions of the tools that the check measures or uses."""
        return {}

    @abstractmethod
    def run(self) -> None:
        """Run the check on this node, and report with `session.measure` and `session.flag`."""


def main(check: type[Check]) -> NoReturn:
    """Run a check on this node, record how it ended, and exit."""
    parser = argparse.ArgumentParser(description=check.__doc__)
    parser.add_argument("--spec", type=Path, required=True, help="a spec.json that llmb-run wrote")
    parser.add_argument("--output_dir", type=Path, help="default: the spec's folder")
    # Only the job script passes these. If they are missing, torchrun started one copy per device.
    parser.add_argument("--node-rank", type=int, help="this node's index, from 0")
    parser.add_argument("--nodes", type=int, default=1, help="the job's number of nodes")
    flags = parser.parse_args()
    if flags.node_rank is None and "LOCAL_RANK" in os.environ:
        sys.exit("ERROR: This is a check. Set `process_group: false` under `run` in metadata.yaml.")
    spec = JobSpec.load(flags.spec)
    hide_secrets_in_output(spec)
    run_dir = (flags.output_dir or flags.spec.parent).absolute()
    session = NodeSession(spec, run_dir, flags.node_rank or 0, flags.nodes)
    session.start(check.versions(spec))
    threading.Thread(target=_watch, args=[session], daemon=True).start()
    try:
        check(session).run()
    except LlmbError as error:
        _end(session, " ".join(error.problems))
    except BaseException as error:  # sys.exit too: only a check that returns has completed
        traceback.print_exc()
        message = session.without_secrets(str(error))[:500]
        _end(session, f"the check raised {type(error).__name__}: {message}")
    _end(session, None)


def _watch(session: NodeSession) -> NoReturn:
    """End the check if the job is asked to stop, or if it times out."""
    limit_s = CheckParams.of(session.spec.params).hang_timeout_s
    deadline = time.monotonic() + limit_s
    while time.monotonic() < deadline:
        if (session.run_dir / STOP_FILE).exists():
            _end(session, "the job was stopped", "stopped")
        time.sleep(_POLL_S)
    _end(session, f"the check timed out (hang_timeout_s={limit_s})", "timeout")


def _end(session: NodeSession, failure: str | None, kind: FailureKind | None = None) -> NoReturn:
    """Record how the check ended, and exit without waiting for a thread that hangs."""
    _END_LOCK.acquire()  # never released, so only the first thread to get here records the end
    status = 1
    try:
        for clean_up in session.before_end:
            clean_up()
        if failure:
            session.fail(failure, kind)
        else:
            session.complete()
            status = 0
        sys.stdout.flush()
    except OSError as error:
        print(f"ERROR: {session.node}: Cannot record the result: {error}", file=sys.stderr)
    finally:
        os._exit(status)
