"""What measuring a step's breakdown costs, on two ranks, and how it agrees with torch's profiler.

A measured step and the one after it take turns with two that are not measured, so that switching
the marks on and off is charged too. The CPU time that they add is set against the time of all the
steps among which a run would measure one.

    python -m torch.distributed.run --standalone --nproc-per-node 2 benchmarks/breakdown.py

It also takes a number of rounds, and then layouts, as in `1000 strategy=ddp`.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from measure import ROOT, alternate

from llmb_run.report.statistics import statistic_of
from llmb_run.train.arguments import parse_arguments
from llmb_run.train.loop import StopRequest, run_step
from llmb_run.train.optimizer import Optimizer
from llmb_run.train.session import Session
from llmb_run.train.timing.step_timer import StepTimer
from llmb_run.train.world import join_world
from support.ranks import load_workload

WORKLOAD = "pretrain_llama3.1"
LAYOUTS = ("--strategy=ddp", "--strategy=fsdp2", "--tp=2", "--cp=2", "--pp=2")
ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 150


def measure(session):
    task = load_workload(WORKLOAD)(session)
    parallel = task.build()
    optimizer = Optimizer(parallel, "fp32")
    stop = StopRequest(session.run_dir, session.world.rank)
    timer = StepTimer(session, parallel)
    batches = task.step(1)
    bare_steps_s, intervals = [], []

    def step(is_measured):
        timer.interval = 1
        timer.before_step(is_measured)
        began = time.perf_counter()
        timer.data_arrived()
        run_step(task, parallel, optimizer, batches, 1e-4, stop, timer.timeline)
        seconds = time.perf_counter() - began
        timer.after_step(seconds, 0.0, is_measured)
        if is_measured:
            intervals.append(timer.interval)
        else:
            bare_steps_s.append(seconds)

    def two_steps(is_measured):
        began = time.thread_time()
        step(is_measured)
        step(False)
        return time.thread_time() - began

    two_steps(True)
    times = alternate(ROUNDS, bare=lambda: two_steps(False), marked=lambda: two_steps(True))
    pairs = zip(times["marked"], times["bare"], strict=True)
    added = statistic_of([marked - bare for marked, bare in pairs])
    step_s, interval = statistics.median(bare_steps_s), statistics.median_low(intervals)
    cost, low, high = (seconds / (interval * step_s) for seconds in (added.mean, *added.ci95))

    with torch.profiler.profile() as profiler:
        step(True)
    timer.close()
    ours_s = timer.timeline.seconds()["communication"]
    # gloo's threads time their own work, of which a rank waits for all that it does not overlap.
    theirs_s = (
        sum(row.cpu_time_total for row in profiler.key_averages() if "gloo:" in row.key) / 1e6
    )
    return (
        f"{len(timer.timeline) // 2} waits add {added.mean * 1000:.1f} ms to a step of "
        f"{step_s * 1000:.0f} ms; with one in {interval} measured, that costs {cost:.2%} "
        f"(95%: {low:.2%} to {high:.2%}; target <= 1%); communication {ours_s * 1000:.0f} ms, "
        f"and the profiler's time in gloo {theirs_s * 1000:.0f} ms"
    )


def main():
    world = None
    for layout in [f"--{name}" for name in sys.argv[2:]] or LAYOUTS:
        words = f"--model_size=tiny --gpu_type=cpu --global_batch_size=8 --batch_size=2 {layout}"
        spec = parse_arguments(ROOT / "workloads" / WORKLOAD, {}, words.split()).spec
        world = world or join_world(spec)
        with tempfile.TemporaryDirectory() as scratch:
            session = Session(spec, Path(scratch), world)
            session.say(f"{layout}: {measure(session)}")
            session.watchdog.disarm()


if __name__ == "__main__":
    main()
