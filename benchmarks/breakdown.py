"""What measuring a step's breakdown costs, on two ranks, and how it agrees with torch's profiler.

A difference of 1% between steps drowns in a shared machine's noise. So the waits of a real
step are counted, and each is charged the CPU time that it adds in a tight loop, in the dearest way:
through torch's dispatcher. Steps with and without marks also take turns, as a coarse check.

    python -m torch.distributed.run --standalone --nproc-per-node 2 benchmarks/breakdown.py

It also takes a number of rounds, and then layouts, as in `200 strategy=fsdp2`.
"""

import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from measure import ROOT, alternate

from llmb_run.results.intervals import statistic_of
from llmb_run.train.arguments import parse_arguments
from llmb_run.train.loop import StopRequest, run_step
from llmb_run.train.monitoring.timeline import Timeline
from llmb_run.train.monitoring.waits import watch_waits
from llmb_run.train.optimizer import Optimizer
from llmb_run.train.session import Session
from llmb_run.train.step_timer import StepTimer
from llmb_run.train.world import join_world
from support.ranks import load_workload

WORKLOAD = "pretrain_llama3.1"
LAYOUTS = ("--strategy=ddp", "--strategy=fsdp2", "--tp=2", "--cp=2", "--pp=2")
ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 12
CALLS = 2000


def cost_of_a_wait(device):
    """The CPU time that watching adds to one wait, with its two marks and their reading."""
    tensor = torch.zeros(1)
    line = Timeline(device)

    def waits():
        began = time.thread_time()
        line.start()
        for _ in range(CALLS):
            torch.ops._c10d_functional.wait_tensor(tensor)
        line.stop()
        line.seconds()
        return (time.thread_time() - began) / CALLS

    def watched():
        with watch_waits(line, torch.nn.Identity(), device):
            return waits()

    times = alternate(5, bare=waits, watched=watched)
    return statistics.median(times["watched"]) - statistics.median(times["bare"])


def measure(session, wait_s):
    task = load_workload(WORKLOAD)(session)
    parallel = task.build()
    optimizer = Optimizer(parallel, "fp32")
    stop = StopRequest(session.run_dir, session.world.rank)
    timer = StepTimer(session, parallel)
    batches = task.step(1)

    def step(is_marked):
        timer.before_step(is_marked)
        began = time.thread_time()
        timer.data_arrived()
        run_step(task, parallel, optimizer, batches, 1e-4, stop, timer.timeline)
        timer.timeline.stop()
        return time.thread_time() - began

    def settled(is_marked):
        step(is_marked)  # this one pays for the switch, which a run makes seldom or never
        return step(is_marked)

    step(False)
    times = alternate(ROUNDS, bare=lambda: settled(False), marked=lambda: settled(True))
    bare_s = statistics.median(times["bare"])
    ratios = [marked / bare for bare, marked in zip(times["bare"], times["marked"], strict=True)]
    direct = statistic_of([math.log(ratio) for ratio in ratios])
    middle, low, high = (math.expm1(value) for value in (direct.mean, *direct.ci95))
    waits = len(timer.timeline) // 2

    with torch.profiler.profile() as profiler:
        step(True)
    timer.close()
    ours_s = timer.timeline.seconds()["communication"]
    # gloo's threads time their own work, of which a rank waits for all that it does not overlap.
    theirs_s = (
        sum(row.cpu_time_total for row in profiler.key_averages() if "gloo:" in row.key) / 1e6
    )
    return (
        f"{waits} waits add {waits * wait_s / bare_s:.2%} to {bare_s * 1000:.0f} ms of CPU time; "
        f"in turns {middle:+.1%} (95%: {low:+.1%} to {high:+.1%}); communication "
        f"{ours_s * 1000:.0f} ms, and the profiler's time in gloo {theirs_s * 1000:.0f} ms"
    )


def main():
    world = None
    for layout in [f"--{name}" for name in sys.argv[2:]] or LAYOUTS:
        words = f"--model_size=tiny --gpu_type=cpu --global_batch_size=8 --batch_size=2 {layout}"
        spec = parse_arguments(ROOT / "workloads" / WORKLOAD, {}, words.split()).spec
        world = world or join_world(spec)
        with tempfile.TemporaryDirectory() as scratch:
            session = Session(spec, Path(scratch), world)
            session.say(f"{layout}: {measure(session, cost_of_a_wait(world.device))}")
            session.watchdog.disarm()
    session.say("Every step was marked, which a run does only while that is cheap; target <= 1%")


if __name__ == "__main__":
    main()
