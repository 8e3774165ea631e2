"""One full training step at cluster scale on fake ranks and fake tensors.

It shows that the layout works at that scale, and holds the launcher's memory estimate against
torch's memory tracker.

    python benchmarks/simulate.py
    python benchmarks/simulate.py pretrain_llama3.1 70b 64 --layers 4 tp=4
"""

import argparse
import contextlib
import json
import runpy
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import yaml

from llmb_run.contract.definition import Definition
from llmb_run.planning.memory import estimate_gb
from llmb_run.train.device import peak_resident_gb

WORKLOADS = Path(__file__).resolve().parents[1] / "workloads"
CASES = [
    "pretrain_gpt3 5b 512",
    "pretrain_llama3.1 8b 8",
    "pretrain_llama3.1 8b 8 gradient_checkpointing=false",
    "pretrain_llama3.1 70b 64",
    "pretrain_llama3.1 405b 256",
    "pretrain_llama3.1 405b 512",
]


def shape_inference_untracked():
    """DTensor infers shapes on whole, fake tensors, which the tracker would count as real."""
    from torch.distributed.tensor._sharding_prop import ShardingPropagator
    from torch.utils._python_dispatch import _disable_current_modes

    infer = ShardingPropagator._propagate_tensor_meta_non_cached

    def untracked(*arguments):
        with _disable_current_modes():
            return infer(*arguments)

    return mock.patch.object(ShardingPropagator, infer.__name__, untracked)


def tracked_gb(spec):
    import torch
    import torch.distributed as dist
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from llmb_run.train.loop import accumulate
    from llmb_run.train.optimizer import Optimizer
    from llmb_run.train.pretrain.task import Pretrain
    from llmb_run.train.pretrain.weights import Fresh
    from llmb_run.train.world import World

    defined = runpy.run_path(str(WORKLOADS / spec.workload / "train.py")).values()
    [workload] = [kind for kind in defined if getattr(kind, "__bases__", ()) == (Pretrain,)]
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=spec.scale)
    world = World(0, spec.scale, 0, torch.device("cpu"), "fake", dist.HashStore())
    task = workload(SimpleNamespace(spec=spec, world=world, stand_ins=[]))
    # The mesh needs real tensors, and until it is initialised the model takes no memory.
    with mock.patch.object(Fresh, "initialise", autospec=True) as postponed:
        parallel = task.build()
    with FakeTensorMode(allow_non_fake_inputs=True):
        # The fake mode keeps a weak reference to each tensor, which would stop Module.to.
        with mock.patch("weakref.getweakrefs", return_value=[]):
            Fresh.initialise(*postponed.call_args.args)
        optimizer = Optimizer(parallel, spec.dtype)
        # Adam's state exists from the second step on, and so belongs in the peak.
        for parameter in parallel.model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step(0.0)
        with (
            shape_inference_untracked(),
            FSDPMemTracker(parallel.model, optimizer.adamw) as tracker,
        ):
            passes = iter(range(2 * task.params.grad_accum))

            def mark():
                if next(passes) % 2:
                    tracker.reset_mod_stats()

            accumulate(parallel, optimizer, task.step(1), mark)
            optimizer.step(1e-4)
    return max(sizes["Total"] for sizes in tracker.get_tracker_snapshot("peak").values()) / 1e9


def simulate(workload, size, scale, layers, settings):
    definition = Definition(yaml.safe_load((WORKLOADS / workload / "metadata.yaml").read_text()))
    given = definition.parse(dict(setting.split("=") for setting in settings))
    spec = definition.spec(size, "bf16", scale, "h100", given)
    if layers:
        spec = replace(spec, architecture=spec.architecture | {"num_hidden_layers": layers})
    began = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        tracked = tracked_gb(spec)
    return {
        "tracked_gb": round(tracked, 2),
        "estimated_gb": round(estimate_gb(spec), 2),
        "host_gb": round(peak_resident_gb(), 2),
        "seconds": round(time.perf_counter() - began),
    }


def main():
    if len(sys.argv) == 1:
        for case in CASES:
            print(case, end=": ", flush=True)
            subprocess.run([sys.executable, __file__, *case.split()], check=True)
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("size")
    parser.add_argument("scale", type=int)
    parser.add_argument("--layers", type=int, help="shorten the model")
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE")
    print(json.dumps(simulate(**vars(parser.parse_intermixed_args()))))


if __name__ == "__main__":
    main()
