"""What a check's script calls."""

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
from llmb_run.contract.spec import STOP_FILE, JobSpec

_POLL_S = 0.2


def main(check: type[Check]) -> NoReturn:
    """Run a check on this node, record how it ended, and exit."""
    parser = argparse.ArgumentParser(description=check.__doc__)
    parser.add_argument("--spec", type=Path, required=True, help="a spec.json that llmb-run wrote")
    parser.add_argument("--output_dir", type=Path, help="default: the spec's folder")
    # Only the job script knows these. Without them, torchrun has started one copy for each device.
    parser.add_argument("--node-rank", type=int, help="this node's number, from 0")
    parser.add_argument("--nodes", type=int, default=1, help="the job's number of nodes")
    flags = parser.parse_args()
    if flags.node_rank is None and "LOCAL_RANK" in os.environ:
        sys.exit("ERROR: This is a check. Set `process_group: false` under `run` in metadata.yaml.")
    spec = JobSpec.load(flags.spec)
    run_dir = (flags.output_dir or flags.spec.parent).absolute()
    session = NodeSession(spec, run_dir, flags.node_rank or 0, flags.nodes)
    session.start()
    failure = _run(check, session)
    if failure:
        session.fail(failure)
    else:
        session.complete()
    sys.stdout.flush()
    # A check that hangs is still in its thread, and would hold up an orderly exit.
    os._exit(1 if failure else 0)


def _run(check: type[Check], session: NodeSession) -> str | None:
    """Run the check in a thread, so that it can be given up on. Give why it failed, if it did."""
    outcomes: list[str | None] = []

    def work() -> None:
        try:
            check(session).run()
            outcomes.append(None)
        except LlmbError as error:
            outcomes.append(" ".join(error.problems))
        except BaseException as error:  # sys.exit too, which would otherwise look like a hang
            print(session.without_secrets(traceback.format_exc()), file=sys.stderr)
            outcomes.append(f"the check raised {type(error).__name__}: {str(error)[:500]}")

    limit_s = CheckParams.of(session.spec.params).hang_timeout_s
    deadline = time.monotonic() + limit_s
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    while True:
        worker.join(_POLL_S)
        if outcomes:
            return outcomes[0]
        if (session.run_dir / STOP_FILE).exists():
            return "the job was stopped"
        if time.monotonic() > deadline:
            return f"the check took over hang_timeout_s={limit_s}"
