"""The training loop that all workloads share."""

import gc
import math
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.spec import STOP_FILE
from llmb_run.train.checkpoint import Checkpoints
from llmb_run.train.data.order import StepData, derived_seed
from llmb_run.train.device import end_graph, keep_freed_memory
from llmb_run.train.drill import Drill
from llmb_run.train.monitoring.provenance import AttentionKernel
from llmb_run.train.monitoring.timeline import Timeline
from llmb_run.train.optimizer import Optimizer
from llmb_run.train.parallel.compiling import graphs_compiled
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.probe import Probe
from llmb_run.train.session import Session
from llmb_run.train.timing.profiling import traced_steps, tracing
from llmb_run.train.timing.step_timer import StepTimer, why_unmeasurable
from llmb_run.train.workload import Task

# Enough steps for Neuron's compiler to see every graph of a run.
_COMPILE_PASS_STEPS = 65
_STEPS_PER_FULL_COLLECTION = 500


class StopRequest:
    """Whether this rank has been asked to stop, by SIGTERM or by the run's stop file.

    Ranks learn of a stop at different times, so they agree on it in the step's all-reduce.
    """

    def __init__(self, run_dir: Path, rank: int) -> None:
        self._file = run_dir / STOP_FILE
        self._reads_file = rank == 0
        self._signalled = False
        signal.signal(signal.SIGTERM, self._on_signal)

    def is_set(self) -> bool:
        return self._signalled or self._has_file()

    def reason(self) -> str:
        """Return the reason in the stop file, or `terminated`."""
        written = self._file.read_text().strip() if self._has_file() else ""
        return written.replace("_", " ") or "terminated"

    def _has_file(self) -> bool:
        return self._reads_file and self._file.exists()

    def _on_signal(self, number: int, frame: object) -> None:
        self._signalled = True


@dataclass(frozen=True)
class StepOutcome:
    """What all ranks agree on at the end of a step."""

    loss: float
    grad_norm: float
    stop_requested: bool
    # Whether any rank compiled a graph during the step.
    compiled: bool


def train(task: Task) -> int:
    """Train from the latest checkpoint to the last step.

    Returns the exit status: 0 for a valid result, 1 for a failure and 2 for a requested stop.
    """
    session = task.session
    params = task.params
    world = task.world
    dtype = task.spec.dtype
    parallel = task.build()
    drill = Drill(session, params, task.max_steps)
    optimizer = Optimizer(parallel, dtype)
    checkpoints = Checkpoints(session, parallel, optimizer)
    saver = checkpoints.saver

    first = checkpoints.restore() + 1
    last = min(task.max_steps, _COMPILE_PASS_STEPS) if session.compiling_only else task.max_steps
    first_timed = first + min(params.timing_warmup_steps, max(task.max_steps - 1, 0))
    traced = traced_steps(task.spec, params, first, last)
    session.start(
        first,
        task.max_steps,
        params.peak_dtype(dtype),
        data=task.data,
        parameter_count=task.parameter_count,
        precision=params.precision(dtype),
        no_breakdown_reason=why_unmeasurable(parallel),
        restart_drill=params.restart_drill,
    )
    session.watchdog.progress.follow(parallel.blocks)
    session.watchdog.progress.follow_experts(parallel.mixtures)
    stop = StopRequest(session.run_dir, world.rank)
    task.is_asked_to_stop = stop.is_set
    probe = Probe(session, parallel)
    attention = AttentionKernel(world.device)
    keep_freed_memory(world.device)

    def load_step(number: int) -> StepData:
        step = task.step(number)
        return step.pinned() if world.device.type == "cuda" else step

    with ExitStack() as stack:
        log = stack.enter_context(closing(StepLog(session, params, first, task.max_steps)))
        stack.enter_context(_manual_garbage_collection())
        timer = stack.enter_context(closing(StepTimer(session, parallel)))
        loader = stack.enter_context(ThreadPoolExecutor(1))
        prefetched = loader.submit(load_step, first)
        must_probe = False
        for number in range(first, last + 1):
            is_timed = first_timed <= number < traced.start
            timer.before_step(is_timed)
            if traced and number == traced.start:
                stack.enter_context(tracing(session, params, len(traced)))
            # The first step compiles, and opens every connection.
            limit_s = params.setup_timeout_s if number == first else params.hang_timeout_s
            session.watchdog.expect(f"step {number}", limit_s)

            began = time.perf_counter()
            step = prefetched.result()
            data_s = time.perf_counter() - began
            timer.data_arrived()
            prefetched = loader.submit(load_step, min(number + 1, last))
            lr = params.learning_rate_at(number, task.max_steps)
            torch.manual_seed(derived_seed(params.seed, "dropout", number, world.rank))
            with attention.watching():
                outcome = run_step(task, parallel, optimizer, step, lr, stop, timer.timeline)
            seconds = time.perf_counter() - began

            if is_timed and outcome.compiled and number > first:
                session.say(f"Step {number} is not timed, since a rank compiled during it.")
                is_timed = False
            timer.after_step(seconds, data_s, is_timed)
            log.add(number, step, outcome, lr, seconds, is_timed)
            if session.compiling_only:
                continue
            # A save in the background slows some ranks more than others, through no fault.
            probe.compute.end_step(seconds, is_timed and not saver.is_running)
            saver.after_step(seconds, is_timed)
            if fault := _divergence(outcome, optimizer):
                saver.close()
                session.stop("failed", f"{fault} at step {number}")
                return 1
            stopping = outcome.stop_requested and number < last
            interval = params.checkpoint_interval
            saving = interval and (number % interval == 0 or stopping)
            # Record before each checkpoint, so that a resumed run has the earlier steps' timings.
            if saving or stopping or number == last:
                timer.record(number)
            # No save may outlast the timed steps: it would disturb the last probe and the trace.
            is_at_end = stopping or number >= traced.start - 1
            if number == first and not is_at_end:
                checkpoints.prepare(number)
            if saving:
                checkpoints.save(number, must_wait=is_at_end)
            elif is_at_end:
                saver.wait()
            if stopping:
                session.stop("stopped", f"stopped after step {number} of {last}: {stop.reason()}")
                saver.close()
                return 2
            must_probe |= number in (first_timed, traced.start - 1)
            if number < traced.start and not saver.is_running:
                # The last step completes the run despite a stop request, so the probe must finish.
                must_stop = stop.is_set if number + 1 < last else lambda: False
                probe.after_step(seconds, must_probe, must_stop)
                must_probe = False
            task.after_step(number, parallel)
            if drill.is_due(number):
                saver.wait()  # the drill is to time a load
                drill.kill(number)
            if number % _STEPS_PER_FULL_COLLECTION == 0:
                gc.collect()
        saver.close()
        session.expect_setup("finishing")
    if session.compiling_only:
        return 0
    memory_gb = session.peak_memory_gb()
    del optimizer, checkpoints, saver  # evaluation may need their memory
    evaluation = task.finish(parallel)
    is_valid = session.complete(
        peak_memory_gb=memory_gb,
        attention_kernel=attention.name,
        evaluation=evaluation,
        **probe.verdict(),
    )
    return 0 if is_valid else 1


def run_step(
    task: Task,
    parallel: ParallelModel,
    optimizer: Optimizer,
    step: StepData,
    lr: float,
    stop: StopRequest,
    timeline: Timeline,
) -> StepOutcome:
    """Run the step's passes and update the weights. It waits for the device once, at its end."""
    world = task.world
    watchdog = task.session.watchdog
    graphs_before = graphs_compiled()
    local_loss = parallel.accumulate(step, optimizer.scaler.scale, watchdog.progress)
    timeline.switch_to("optimizer")
    local_norm = optimizer.step(lr)
    timeline.switch_to("compute")

    # One all-reduce carries everything. Every rank has the same norm, so it is divided first.
    flags = torch.tensor([stop.is_set(), graphs_compiled() > graphs_before], dtype=torch.float32)
    values = torch.stack([local_loss, local_norm / world.size])
    sums = torch.cat([values, flags.to(world.device, non_blocking=True)])
    watchdog.advance()
    if world.backend == "mpi":
        sums = sums.cpu()
    dist.all_reduce(sums)
    end_graph(world.device)
    # Collect only the young generations, while the device is still busy.
    gc.collect(1)
    loss_sum, grad_norm, ranks_stopping, ranks_compiling = sums.tolist()
    return StepOutcome(
        loss=loss_sum / step.supervised_tokens,
        grad_norm=grad_norm,
        stop_requested=ranks_stopping > 0,
        compiled=ranks_compiling > 0,
    )


@contextmanager
def _manual_garbage_collection() -> Iterator[None]:
    """Disable automatic collection, which would pause each rank at a different time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _divergence(outcome: StepOutcome, optimizer: Optimizer) -> str | None:
    if not math.isfinite(outcome.loss):
        return "the loss is not finite"
    # The loss scaler causes overflows on purpose, and skips those steps.
    if not math.isfinite(outcome.grad_norm) and not optimizer.scaler.is_enabled():
        return "the gradient norm is not finite"
    return None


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
        outcome: StepOutcome,
        lr: float,
        seconds: float,
        timed: bool,
    ) -> None:
        loss = outcome.loss
        values = {"loss": loss, "lr": lr, "grad_norm": outcome.grad_norm, "step_time_s": seconds}
        counts = {name: count for name, count in vars(step).items() if name != "micro_batches"}
        marks = {"timed": timed} | ({"compiled": True} if outcome.compiled else {})
        self._session.record("step", step=number, **values, **counts, **marks)
        if number % self._interval == 0 and not self._session.compiling_only:
            self._session.say(
                f"step {number}/{self._max_steps}  loss {loss:.4f}  lr {lr:.3g}  {seconds:.3f} s"
                f"  {step.samples / seconds:,.2f} samples/s  {step.tokens / seconds:,.0f} tokens/s"
            )
        if self._tensorboard:
            for name, value in (values | {"samples_per_s": step.samples / seconds}).items():
                self._tensorboard.add_scalar(name, value, number)
