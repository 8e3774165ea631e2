"""The restart drill: killing one rank on purpose, so that the job's recovery can be timed."""

import os
import signal

from llmb_run.contract.errors import UserError
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.spec import DRILL_FILE
from llmb_run.train.session import Session


class Drill:
    """Kills the last rank halfway between two checkpoints, once in a run's life.

    Every rank must make each call.
    """

    def __init__(self, session: Session, params: TrainParams, max_steps: int) -> None:
        self._session = session
        self._interval = params.checkpoint_interval
        self._max_steps = max_steps
        self._file = session.run_dir / DRILL_FILE
        self._is_pending = False
        if params.restart_drill:
            # Where the data decides the number of steps, the launcher could not check it.
            if problem := params.drill_problem(max_steps):
                raise UserError(problem)
            self._is_pending = not session.world.on_rank0(self._file.exists)

    def is_due(self, step: int) -> bool:
        """Whether to kill after this step. A job that stops there is killed an interval later."""
        if not self._is_pending or not self._interval < step < self._max_steps:
            return False
        return step % self._interval == self._interval // 2

    def kill(self, step: int) -> None:
        """Kill the rank. The others carry on, and find out as they would after a real fault."""
        session = self._session
        victim = session.ranks[-1]
        self._is_pending = False
        session.say(f"DRILL: killing rank {victim['rank']} on {victim['host']} after step {step}.")
        session.record("drill", step=step, rank=victim["rank"])
        session.world.on_rank0(self._file.touch)
        if session.world.rank == victim["rank"]:
            os.kill(os.getpid(), signal.SIGKILL)
