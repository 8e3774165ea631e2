"""A step's breakdown in one process, and on a simulated GPU stream."""

import faulthandler
import sys
import threading
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from llmb_run.train import loop
from llmb_run.train.monitoring import timeline
from llmb_run.train.monitoring.timeline import watch_waits
from llmb_run.train.optimizer import Optimizer
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.timing import step_timer
from support.ranks import result

pytestmark = pytest.mark.train

GPU = torch.device("cuda", 0)


def short_run(task):
    return task("pretrain_llama3.1", max_steps=7, global_batch_size=1, batch_size=1, seq_len=16)


@pytest.mark.slow
def test_a_slow_loader_and_a_slow_optimizer_each_get_their_time(task, monkeypatch):
    """Use a clock that advances only during the parts of a step, each by a known time."""
    ours = short_run(task)
    now = [0.0]

    def takes(seconds, owner, name):
        original = getattr(owner, name)

        def call(*arguments):
            now[0] += seconds
            return original(*arguments)

        monkeypatch.setattr(owner, name, call)

    for module in (loop, timeline):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    takes(1.2, Future, "result")  # the wait for the loader's thread
    takes(0.3, ParallelModel, "accumulate")
    takes(0.05, Optimizer, "step")
    assert ours.run() == 0
    found = result(ours.session.run_dir)
    assert found["bound_by"] == "data"
    expected = {"data": 1.2, "compute": 0.3, "communication": 0, "optimizer": 0.05}
    assert {part: found["step_breakdown_s"][part] for part in expected} == pytest.approx(expected)


@pytest.mark.slow
def test_dear_marks_are_made_in_few_steps(task, monkeypatch):
    monkeypatch.setattr(step_timer.StepTimer, "_time_a_mark", lambda self: 1.0)
    ours = short_run(task)
    original = timeline.Timeline.seconds
    with mock.patch.object(
        timeline.Timeline, "seconds", autospec=True, side_effect=original
    ) as read:
        assert ours.run() == 0
    found = result(ours.session.run_dir)
    assert (read.call_count, found["timed_steps"]) == (1, 5)
    assert sum(found["step_breakdown_s"].values()) == pytest.approx(found["step_time_s"]["mean"])


@pytest.mark.parametrize(("ranks", "step_s", "interval"), [(1, 0.05, 1), (2, 0.05, 8), (2, 1, 1)])
def test_short_steps_on_several_ranks_pay_for_the_wrapping(monkeypatch, ranks, step_s, interval):
    monkeypatch.setattr(step_timer.StepTimer, "_time_a_mark", lambda self: 1e-5)
    world = SimpleNamespace(device=torch.device("cpu"), size=ranks)
    params = SimpleNamespace(overlaps_tensor_parallel=False)
    parallel = SimpleNamespace(world=world, params=params, model=torch.nn.Identity())
    timer = step_timer.StepTimer(SimpleNamespace(world=world), parallel)
    timer.before_step(is_timed=True)
    timer.data_arrived()
    timer.after_step(step_s, 0.0, is_timed=True)
    timer.close()
    # Wrapping takes about 1 ms: 0.25% of eight short steps, and 0.5% of four.
    assert timer.interval == interval


def test_other_threads_run_during_a_watched_wait():
    """The transfer ends only if a Python thread can run, as when gloo frees a tensor."""
    c10d, cpu = torch._C._distributed_c10d, torch.device("cpu")
    tensor, future, line = torch.zeros(1), torch.futures.Future(), timeline.Timeline(cpu)
    c10d._register_work(tensor, c10d._create_work_from_future(future))
    faulthandler.dump_traceback_later(60, exit=True, file=sys.__stderr__)  # it needs no GIL
    try:
        with watch_waits(line, torch.nn.Identity(), cpu):
            line.start()
            threading.Timer(0.2, future.set_result, [[tensor]]).start()
            torch.ops._c10d_functional.wait_tensor(tensor)
            line.stop()
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert line.seconds()["communication"] > 0.1


@pytest.mark.slow
def test_code_that_calls_a_collective_is_not_compiled_again(world):
    @torch.compile(backend="eager", fullgraph=True)
    def summed(tensor):
        dist.all_reduce(tensor)
        return tensor + 1

    summed(torch.ones(1))
    line = timeline.Timeline(world.device)
    with (
        watch_waits(line, torch.nn.Identity(), world.device),
        torch.compiler.set_stance("fail_on_recompile"),
    ):
        line.start()
        assert summed(torch.ones(1)) == 2
        line.stop()
    assert line.seconds()["communication"] > 0


@pytest.fixture
def gpu(monkeypatch):
    """A stream that runs what is queued in order, and a host with a clock of its own."""
    state = SimpleNamespace(now=0.0, busy_until=0.0)

    def queue(host_s, device_s):
        state.now += host_s
        state.busy_until = max(state.busy_until, state.now) + device_s

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            assert stream is compute_stream
            self.at = max(state.busy_until, state.now)

        def synchronize(self):
            state.now = max(state.now, self.at)

        def elapsed_time(self, later):
            assert state.now >= later.at, "both events must be completed"
            return 1000 * (later.at - self.at)

    class Stream:
        def wait_event(self, done_at):
            if self is compute_stream:
                state.busy_until = max(state.busy_until, done_at)

    state.stream = compute_stream = Stream()
    state.queue = queue
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: state.stream)
    monkeypatch.setattr(timeline, "time", SimpleNamespace(perf_counter=lambda: state.now))
    return state


@pytest.mark.parametrize(("host_s", "device_s", "idle_s"), [(0.001, 0.01, 0), (0.01, 1e-5, 0.1)])
def test_a_gpu_that_waits_for_python_is_told_from_a_busy_one(gpu, host_s, device_s, idle_s):
    line = timeline.Timeline(GPU)
    line.start()
    for _ in range(10):
        gpu.queue(host_s, device_s)
        line.mark()
    line.stop()
    seconds = line.seconds()
    assert seconds["compute"] == pytest.approx(0.1, abs=0.002)
    assert seconds.get("host", 0) == pytest.approx(idle_s, abs=0.002)


def test_on_a_gpu_only_what_holds_up_the_compute_stream_is_communication(gpu, monkeypatch):
    group = dist.ProcessGroup
    monkeypatch.setattr(group, "allreduce", lambda: gpu.queue(0, 0.25))
    monkeypatch.setattr(group, "allgather", lambda: gpu.queue(2, 0))
    before = (group.allreduce, torch.cuda.Stream.wait_event, vars(dist.Work)["wait"])
    compute = gpu.stream
    line = timeline.Timeline(GPU)
    with watch_waits(line, torch.nn.Identity(), GPU):
        line.start()
        gpu.stream = torch.cuda.Stream()
        group.allgather()  # its launch, for another stream
        gpu.stream = compute
        gpu.queue(0, 1)
        compute.wait_event(2.5)  # hidden
        compute.wait_event(3.5)
        line.switch_to("optimizer")
        gpu.queue(0, 2)
        group.allreduce()
        line.stop()
    assert gpu.now == 2, "the host waited for the device"
    seconds = line.seconds()
    assert [seconds[part] for part in ("compute", "communication", "optimizer")] == [3, 0.75, 2]
    assert before == (group.allreduce, torch.cuda.Stream.wait_event, vars(dist.Work)["wait"])
