"""The one training loop."""

import gc
import math
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from llmb_run.contract.spec import STOP_FILE
from llmb_run.train.checkpoint import Checkpoints
from llmb_run.train.data.order import derived_seed
from llmb_run.train.data.step import Step, on_device
from llmb_run.train.device import end_graph, keep_freed_memory
from llmb_run.train.optimizer import Optimizer, learning_rate
from llmb_run.train.parallel.compiling import graphs_compiled
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.probe import Probe
from llmb_run.train.profiling import traced_steps, tracing
from llmb_run.train.step_log import StepLog
from llmb_run.train.task import Task

# Enough for Neuron's compiler to meet every graph of a run.
_COMPILE_PASS_STEPS = 65
_STEPS_PER_FULL_COLLECTION = 500


class StopRequest:
    """Each rank hears of a stop at its own time. They agree on it with the step's loss."""

    def __init__(self, run_dir: Path, rank: int) -> None:
        self._file = run_dir / STOP_FILE if rank == 0 else None
        self._signalled = False
        signal.signal(signal.SIGTERM, self._on_signal)

    def is_made(self) -> bool:
        return self._signalled or bool(self._file and self._file.exists())

    def reason(self) -> str:
        said = self._file.read_text().strip() if self._file and self._file.exists() else ""
        return said.replace("_", " ") or "terminated"

    def _on_signal(self, number: int, frame: object) -> None:
        self._signalled = True


def train(task: Task) -> int:
    session, params, world, spec = task.session, task.params, task.world, task.spec
    parallel = task.build()
    optimizer = Optimizer(parallel, spec.dtype)
    checkpoints = Checkpoints(session, parallel, optimizer)
    first = checkpoints.restore() + 1
    last = min(task.max_steps, _COMPILE_PASS_STEPS) if session.compiling_only else task.max_steps
    first_timed = first + min(params.timing_warmup_steps, max(task.max_steps - 1, 0))
    traced = traced_steps(spec, params, first, last)
    peak_dtype, precision = params.peak_dtype(spec.dtype), params.precision(spec.dtype)
    session.start(first, task.max_steps, peak_dtype, data=task.data, precision=precision)
    session.watchdog.progress.follow(parallel.blocks)
    stop, probe = StopRequest(session.run_dir, world.rank), Probe(session)

    keep_freed_memory(world.device)

    def prepare(number: int) -> Step:
        return task.step(number).pinned() if world.device.type == "cuda" else task.step(number)

    with ExitStack() as stack:
        log = stack.enter_context(StepLog(session, params, first, task.max_steps))
        stack.enter_context(_collecting_garbage_by_hand())
        loader = stack.enter_context(ThreadPoolExecutor(1))
        coming = loader.submit(prepare, first)
        for number in range(first, last + 1):
            if number == traced.start and traced:
                stack.enter_context(tracing(session, params))
            # The first step compiles, and opens every connection.
            limit_s = params.setup_timeout_s if number == first else params.hang_timeout_s
            session.watchdog.expect(f"step {number}", limit_s)
            began = time.perf_counter()
            step, coming = coming.result(), loader.submit(prepare, min(number + 1, last))
            rate = learning_rate(params, number, task.max_steps)
            torch.manual_seed(derived_seed(params.seed, "dropout", number, world.rank))
            loss, norm, stopping, compiled = run_step(task, parallel, optimizer, step, rate, stop)
            seconds = time.perf_counter() - began
            is_timed = first_timed <= number < traced.start
            if is_timed and compiled and number > first:
                session.say(f"Step {number} is not timed, since a rank compiled during it.")
                is_timed = False
            log.add(number, step, loss, norm, rate, seconds, is_timed)
            if session.compiling_only:
                continue
            if fault := _divergence(loss, norm, optimizer):
                session.stop("failed", f"{fault} at step {number}")
                return 1
            stopping = stopping and number < last
            if (every := params.checkpoint_interval) and (number % every == 0 or stopping):
                checkpoints.save(number)
            if stopping:
                session.stop("stopped", f"stopped after step {number} of {last}: {stop.reason()}")
                return 2
            if number < traced.start:
                probe.after_step(seconds, force=number in (first_timed, traced.start - 1))
            task.after_step(number, parallel)
            if number % _STEPS_PER_FULL_COLLECTION == 0:
                gc.collect()
        session.expect_setup("finishing")
    if session.compiling_only:
        return 0
    memory = session.peak_memory_gb()
    del optimizer, checkpoints  # evaluation may need their room
    evaluation = task.finish(parallel)
    return (
        0
        if session.complete(peak_memory_gb=memory, evaluation=evaluation, **probe.verdict())
        else 1
    )


def run_step(
    task: Task,
    parallel: ParallelModel,
    optimizer: Optimizer,
    step: Step,
    rate: float,
    stop: StopRequest,
) -> tuple[float, float, bool, bool]:
    """The mean loss, the gradient's norm, whether to stop, and whether any rank compiled.

    The device is idle afterwards.
    """
    device, watchdog, graphs = task.world.device, task.session.watchdog, graphs_compiled()
    total = accumulate(parallel, optimizer, step, watchdog.advance)
    norm = optimizer.step(rate)
    flags = torch.tensor([stop.is_made(), graphs_compiled() > graphs], dtype=torch.float32)
    sums = torch.stack([total / parallel.params.tensor_parallel, norm / task.world.size])
    shared = torch.cat([sums, flags.to(device, non_blocking=True)])
    watchdog.advance()
    shared = shared.cpu() if task.world.backend == "mpi" else shared
    dist.all_reduce(shared)
    end_graph(device)
    # Only what is young, and while the device is still busy.
    gc.collect(1)
    loss_sum, norm_value, stops, compilers = shared.tolist()
    return loss_sum / step.supervised_tokens, norm_value, stops > 0, compilers > 0


@contextmanager
def _collecting_garbage_by_hand() -> Iterator[None]:
    """Left alone, each rank would pause at a time of its own, and all the others would wait."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def accumulate(
    parallel: ParallelModel, optimizer: Optimizer, step: Step, mark: Callable[[], None]
) -> torch.Tensor:
    """Leaves the step's gradients in the model, and gives this rank's summed loss."""
    device = parallel.world.device
    # Gradients are averaged over ranks, but the mean that we want is over tokens.
    weight = parallel.data_ranks / step.supervised_tokens
    total = torch.zeros((), device=device)
    for index, batch in enumerate(step.micro_batches, 1):
        with parallel.micro_batch(is_last=index == len(step.micro_batches)):
            loss = parallel.loss(on_device(batch, device))
            mark()
            optimizer.scaler.scale(loss * weight).backward()
        total += loss.detach()
        end_graph(device)
        mark()
    return total


def _divergence(loss: float, norm: float, optimizer: Optimizer) -> str | None:
    if not math.isfinite(loss):
        return "the loss is not finite"
    # A scaler provokes overflows on purpose, and skips those steps.
    if not math.isfinite(norm) and not optimizer.scaler.is_enabled():
        return "the gradient's norm is not finite"
    return None
