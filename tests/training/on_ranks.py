"""The parts of test_collectives.py that run on each of two ranks."""

import os
import re
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.append(str(Path(__file__).parents[1]))


def collectives():
    from llmb_run.train.mpi import join_mpi, reduce_bucket

    _store, _ = join_mpi(2, timedelta(minutes=1))
    rank = dist.get_rank()
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64):
        both = torch.randn(2, 1500, 1500, generator=torch.Generator().manual_seed(0)).to(dtype)
        for op, expected in (
            (dist.ReduceOp.SUM, both[0] + both[1]),
            (dist.ReduceOp.MAX, both.amax(0)),
        ):
            own = both[rank].clone().T  # not contiguous
            dist.all_reduce(own, op)
            assert torch.equal(own.T, expected)
    huge = torch.full((2**31 + 5,), rank + 1, dtype=torch.int8)
    dist.all_reduce(huge)
    assert huge.min() == huge.max() == 3
    del huge
    names = [None, None]
    dist.all_gather_object(names, "x" * (rank + 1))
    assert names == ["x", "xx"]

    # The hook for torch's own MPI backend, which no stock wheel has.
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, dtype=torch.bfloat16))
    model.register_comm_hook(None, reduce_bucket)
    model(torch.tensor([1.0 + 2 * rank], dtype=torch.bfloat16)).sum().backward()
    assert model.module.weight.grad.item() == 2
    print("checked")


def loading(folder):
    """Prints the peak of this rank's private memory, as a share of the model's size."""
    import transformers.models.llama.modeling_llama  # noqa: F401  (so that it is not counted)

    from llmb_run.train.arguments import parse_arguments
    from llmb_run.train.session import Session
    from llmb_run.train.world import join_world
    from support.ranks import WORKLOADS, load_workload

    def private_bytes():
        return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    def watch():
        while not time.sleep(0.002):
            seen.append(private_bytes())

    words = [
        "--model_size=135m",
        "--dataset=synthetic",
        "--num_examples=4",
        "--strategy=fsdp2",
        "--gpu_type=cpu",
    ]
    spec = parse_arguments(WORKLOADS / "finetune_qwen", {}, words).spec
    task = load_workload("finetune_qwen")(Session(spec, Path(folder), join_world(spec)))
    from llmb_run.train.finetune import task as module

    load, seen = module.Pretrained, []

    def measured(*arguments):
        seen.append(private_bytes())
        threading.Thread(target=watch, daemon=True).start()
        return load(*arguments)

    module.Pretrained = measured
    size = 4 * sum(parameter.numel() for parameter in task.build().model.parameters())
    print(f"share {(max(seen) - seen[0]) / size}\n", end="", flush=True)
    task.world.barrier()
    os._exit(0)


if __name__ == "__main__":
    {"collectives": collectives, "loading": loading}[sys.argv[1]](*sys.argv[2:])
