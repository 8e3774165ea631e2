"""Our MPI backend against gloo, in the same two processes.

MASTER_ADDR=127.0.0.1 mpirun -np 2 --bind-to none python benchmarks/all_reduce.py
"""

import time
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from measure import alternate, report

from llmb_run.train.mpi.setup import join_mpi
from llmb_run.train.world import launched_size


def seconds(group, data):
    dist.barrier()
    began = time.perf_counter()
    dist.all_reduce(data, group=group)
    dist.barrier()
    return time.perf_counter() - began


torch.set_num_threads(1)
store, _ = join_mpi(launched_size(), timedelta(minutes=5))
gloo = dist.ProcessGroupGloo(store, dist.get_rank(), dist.get_world_size())
for megabytes in (64, 256):
    zeros = torch.zeros(megabytes * 2**20 // 4)
    times = alternate(21, gloo=partial(seconds, gloo, zeros), mpi=partial(seconds, None, zeros))
    if dist.get_rank() == 0:
        report(
            f"{megabytes} MB, gloo's seconds over ours", times["gloo"][1:], times["mpi"][1:], ">= 2"
        )
