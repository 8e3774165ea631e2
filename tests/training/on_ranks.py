"""The parts of tests that need separate processes, mostly as each of two ranks."""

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
    from llmb_run.train.mpi.setup import join_mpi, reduce_bucket

    _store, _ = join_mpi(2, timedelta(minutes=1))
    rank = dist.get_rank()
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64):
        both = torch.randn(2, 1500, 1500, generator=torch.Generator().manual_seed(0)).to(dtype)
        for op, expected in (
            (dist.ReduceOp.SUM, both[0] + both[1]),
            (dist.ReduceOp.MAX, both.amax(0)),
        ):
            local = both[rank].clone().T  # not contiguous
            dist.all_reduce(local, op)
            assert torch.equal(local.T, expected)
    huge = torch.full((2**31 + 5,), rank + 1, dtype=torch.int8)
    dist.all_reduce(huge)
    assert huge.min() == huge.max() == 3
    del huge
    names = [None, None]
    dist.all_gather_object(names, "x" * (rank + 1))
    assert names == ["x", "xx"]

    # The hook for torch's MPI backend, which no stock wheel has.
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
        while True:
            time.sleep(0.002)
            samples.append(private_bytes())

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

    load = module.PretrainedModel
    samples = []

    def measured(*arguments, **options):
        samples.append(private_bytes())
        threading.Thread(target=watch, daemon=True).start()
        return load(*arguments, **options)

    module.PretrainedModel = measured
    size = 4 * sum(parameter.numel() for parameter in task.build().model.parameters())
    print(f"share {(max(samples) - samples[0]) / size}\n", end="", flush=True)
    task.world.barrier()
    os._exit(0)


def xla_groups():
    """Rank 9 of trn1's 32, with torch-xla's process groups. No collective runs."""
    import torch_xla.distributed.xla_backend  # noqa: F401

    from llmb_run.train.parallel.collective_tp import new_groups
    from llmb_run.train.world import World

    dist.init_process_group("xla", store=dist.HashStore(), rank=9, world_size=32)
    groups = new_groups(World(9, 32, 9, torch.device("cpu"), "xla", dist.HashStore()), 8)
    assert groups.tensor._mesh == [list(range(first, first + 8)) for first in range(0, 32, 8)]
    assert groups.data._mesh == [list(range(first, 32, 8)) for first in range(8)]
    print("checked")


def neuron():
    """As torch-neuronx: any use of the device starts the runtime, which the backend must do."""
    from types import SimpleNamespace

    from llmb_run.contract.records.spec import JobSpec
    from llmb_run.train.device import peak_memory_gb
    from llmb_run.train.world import join_world

    started = []

    def backend(store, rank, size, timeout):
        assert not started, "Neuron runtime should not be initialized before the process group"
        started.append(True)
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    torch.utils.rename_privateuse1_backend("neuron")
    dist.Backend.register_backend("neuron", backend, devices=["cpu"])
    sys.modules["torch_neuronx"] = SimpleNamespace(
        set_device=started.append, max_memory_allocated=lambda: 3 * 10**9
    )
    world = join_world(JobSpec("pretrain_gpt3", "5b", "bf16", 1, "trn2", {}))
    assert (started, world.device.type) == ([True], "neuron")
    assert peak_memory_gb(world.device, "trn2") == 3
    print("checked")


def layouts(folder):
    import warnings

    from llmb_run.train.arguments import parse_arguments
    from llmb_run.train.monitoring.progress import RankProgress
    from llmb_run.train.optimizer import Optimizer
    from llmb_run.train.session import Session
    from llmb_run.train.world import join_world
    from support.ranks import WORKLOADS, load_workload

    worlds = []

    def built(key, words):
        spec = parse_arguments(
            WORKLOADS / key, {}, f"--model_size=tiny --gpu_type=cpu {words}".split()
        ).spec
        worlds[:] = worlds or [join_world(spec)]
        task = load_workload(key)(Session(spec, Path(folder, key), worlds[0]))
        parallel = task.build()
        optimizer = Optimizer(parallel, "fp32")

        def step():
            """Returns the names of its passes' collectives."""
            with torch.profiler.profile() as profiler:
                parallel.accumulate(
                    task.step(1), optimizer.scaler.scale, RankProgress(task.world.device)
                )
            optimizer.step(0.001)
            return [event.name for event in profiler.events() if event.name.startswith("c10d::")]

        return parallel, step

    # Otherwise a mesh's groups would hit their backend's timeout before the watchdog's.
    warnings.filterwarnings("error", ".*returned a view tensor")
    parallel, step = built("pretrain_llama3.1", "--tp=2 --setup_timeout_s=5000")
    step()
    for group in parallel.model.head.weight.device_mesh.get_all_groups():
        assert group._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=5120)

    # Two blocks and the root, gathered once for three micro-batches, and reduced for each.
    names = built("pretrain_llama3.1", "--reshard_weights=false --grad_accum=3")[1]()
    assert [sum(word in name for name in names) for word in ("gather", "scatter")] == [3, 9], names

    # Each unit forward, each block backward, and one all-reduce for all adapters.
    names = built("finetune_granite", "--adapter=qlora --strategy=fsdp")[1]()
    assert len(names) <= 3 + 2 + 1 and sum("reduce" in name for name in names) == 1, names

    # With accumulation too, DDP's buckets are the only gradients.
    parallel, step = built("finetune_qwen", "--grad_accum=2 --seq_len=64")
    step()
    step()
    assert (
        len(
            {
                parameter.grad.untyped_storage().data_ptr()
                for parameter in parallel.model.parameters()
            }
        )
        == 1
    )
    print("checked", flush=True)
    parallel.world.barrier()
    os._exit(0)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
