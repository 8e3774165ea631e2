"""The entry point of a check's script."""

import argparse
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

from llmb_run.checks.check import Check, NodeSession
from llmb_run.contract.errors import LlmbError
from llmb_run.contract.params.checks import CheckParams
from llmb_run.contract.records.event_types import FailureKind
from llmb_run.contract.records.job_secrets import hide_secrets_in_output
from llmb_run.contract.records.spec import STOP_FILE, JobSpec

_POLL_S = 0.2
_END_LOCK = threading.Lock()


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
    session.start()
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
