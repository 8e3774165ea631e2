"""A heartbeat that distinguishes a submission in progress from one whose launcher has died."""

import contextlib
import threading
import time
from collections.abc import Iterator

from llmb_run.runs.run import Run

# A client that outlived its launcher has given up by then, with Slurm's default time-out of 10 s.
SUBMISSION_SETTLES_S = 15
_HEARTBEAT_FILE = ".sending"
_HEARTBEAT_S = 2


@contextlib.contextmanager
def sending(run: Run) -> Iterator[None]:
    """Show other commands that the run is being submitted, however long the scheduler takes."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_HEARTBEAT_S):
            with contextlib.suppress(OSError):  # a full disk must not stop the submission
                (run.dir / _HEARTBEAT_FILE).touch()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def is_being_sent(run: Run, settles_s: float = SUBMISSION_SETTLES_S) -> bool:
    """Whether the scheduler may still accept a run that has no job id."""
    last_sign_of_life = run.record.submitted_at
    with contextlib.suppress(OSError):
        last_sign_of_life = max(last_sign_of_life, (run.dir / _HEARTBEAT_FILE).stat().st_mtime)
    return time.time() - last_sign_of_life < settles_s
