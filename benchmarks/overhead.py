"""What timing, events, the watchdog and the slow-rank probe add to a step, on two ranks.

The difference between two runs would drown in noise, so one run is split: the bare loop is the
time in the forward pass, the backward pass and the optimizer, and all the rest is overhead.

    python -m torch.distributed.run --standalone --nproc-per-node 2 benchmarks/overhead.py
"""

import itertools
import runpy
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from measure import ROOT

from llmb_run.train import loop, probe
from llmb_run.train.arguments import parse_arguments
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.session import Session
from llmb_run.train.world import join_world

WORKLOAD = ROOT / "workloads/finetune_llama2"


def clocked(owner, name, spans):
    original = getattr(owner, name)

    def wrapper(*arguments):
        began = time.perf_counter()
        result = original(*arguments)
        spans.append((began, time.perf_counter()))
        return result

    return mock.patch.object(owner, name, wrapper)


def main():
    words = (
        "--model_size=135m --adapter=lora --batch_size=4 --max_steps=160 --save_model=false "
        "--log_interval=999"
    )
    spec = parse_arguments(WORKLOAD, {}, words.split()).spec
    world = join_world(spec)
    passes = []
    updates = []
    probes = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        clocked(ParallelModel, "accumulate", passes),
        clocked(loop.Optimizer, "step", updates),
        clocked(probe.Probe, "_round", probes),
    ):
        session = Session(spec, Path(world.broadcast(scratch)), world)
        runpy.run_path(str(WORKLOAD / "train.py"))["Llama2"](session).run()
        world.barrier()
    bare = [update[1] - start[0] for start, update in zip(passes, updates, strict=True)]
    whole = [later[0] - earlier[0] for earlier, later in itertools.pairwise(passes)]
    extra = [total - work for total, work in zip(whole, bare, strict=False)]
    session.say(
        f"overhead against the bare loop: {sum(extra) / sum(bare):.2%} over {len(whole)} steps of "
        f"{statistics.median(bare):.2f} s, {len(probes)} probes included; median "
        f"{statistics.median(extra) / statistics.median(bare):.2%}; target <= 1%"
    )


if __name__ == "__main__":
    main()
