"""Recording each step as an event, a line in the log and a point in TensorBoard."""

from typing import Any

from llmb_run.contract.params.training import TrainParams
from llmb_run.train.data.step import StepData
from llmb_run.train.session import Session


class StepLog:
    """Writes each step's figures. Only rank 0 produces any output."""

    def __init__(self, session: Session, params: TrainParams, first: int, max_steps: int) -> None:
        self._session = session
        self._interval = params.log_interval
        self._max_steps = max_steps
        self._tensorboard: Any = None
        if params.tensorboard and session.world.rank == 0 and not session.compiling_only:
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(session.run_dir / "tensorboard", purge_step=first)

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()

    def add(
        self,
        number: int,
        step: StepData,
        loss: float,
        grad_norm: float,
        lr: float,
        seconds: float,
        timed: bool,
    ) -> None:
        values = {"loss": loss, "lr": lr, "grad_norm": grad_norm, "step_time_s": seconds}
        counts = {name: count for name, count in vars(step).items() if name != "micro_batches"}
        self._session.record("step", step=number, **values, **counts, timed=timed)
        if number % self._interval == 0 and not self._session.compiling_only:
            self._session.say(
                f"step {number}/{self._max_steps}  loss {loss:.4f}  lr {lr:.3g}  {seconds:.3f} s"
                f"  {step.samples / seconds:,.2f} samples/s  {step.tokens / seconds:,.0f} tokens/s"
            )
        if self._tensorboard:
            for name, value in (values | {"samples_per_s": step.samples / seconds}).items():
                self._tensorboard.add_scalar(name, value, number)
