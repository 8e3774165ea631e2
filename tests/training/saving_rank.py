"""One rank of `run_cases`, whose disk misbehaves on rank 1 as the case's name says.

The cases save every three steps. Rank 1's first save is held until two more steps have run.
"""

# ruff: noqa: E402  # it first puts the tests on the path

import os
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

from llmb_run.train import checkpoint_files
from llmb_run.train.checkpoint import Checkpoints
from llmb_run.train.monitoring.watchdog import Watchdog
from support import case_rank, eventually
from support.install import events

_create_stream = checkpoint_files._SyncingFileSystem.create_stream
_save = Checkpoints.save
_answer_poll = Watchdog._answer_poll


@contextmanager
def _faulty_stream(self, path, mode):
    run_dir = path.parents[2]
    fault = run_dir.name if path.parent.name == "incomplete-6" else None
    if path.parent.name == "incomplete-3" and run_dir.name != "whole":
        eventually(lambda: events(run_dir, "step")[-1]["step"] >= 5, pause=0.01)
        assert not events(run_dir, "checkpoint") and not any(run_dir.glob("checkpoints/step-*"))
    if fault == "hung":
        threading.Event().wait()
    if fault == "full":
        path.symlink_to("/dev/full")
    with _create_stream(self, path, mode) as file:
        yield file
        if fault == "killed":
            eventually(lambda: events(run_dir, "step")[-1]["step"] >= 8, pause=0.01)
            os.kill(os.getpid(), signal.SIGKILL)


def _save_once_if_hung(self, step, must_wait):
    """So that only the save's own time limit ends the job, and soon."""
    if self._session.run_dir.name != "hung":
        _save(self, step, must_wait)
    elif step == 6:
        self.saver._limit_s //= 1200
        _save(self, step, must_wait)


def _answer_only_if_hung(self, store):
    """The earlier cases' watchdogs are still there, and would answer too."""
    if self._run_dir.name == "hung":
        _answer_poll(self, store)


Checkpoints.save = _save_once_if_hung
Watchdog._answer_poll = _answer_only_if_hung
if os.environ["RANK"] == "1":
    checkpoint_files._SyncingFileSystem.create_stream = _faulty_stream
case_rank._run_all(Path(sys.argv[1]), sys.argv[2:])
