"""Joining the job's ranks, and exchanging small values between them."""

import itertools
import os
import pickle
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from llmb_run.contract.errors import UserError
from llmb_run.contract.params.ranks import RankParams
from llmb_run.contract.records.spec import JobSpec
from llmb_run.train.device import claim_device, usable_cores
from llmb_run.train.mpi.setup import join_mpi, require_cuda_support
from llmb_run.train.numa import bind_to_near_cores

T = TypeVar("T")
_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)


def launched_size() -> int:
    """Return the number of ranks that torchrun, mpirun or srun started, or 1 without them."""
    for name in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"):
        if name in os.environ:
            return int(os.environ[name]) or 1
    return 1


@dataclass(frozen=True)
class World:
    """This process's rank and device, and the collectives that coordinate the ranks."""

    rank: int
    size: int
    local_rank: int
    device: torch.device
    backend: str
    store: dist.Store
    # A group on the host for objects and scalars, where the device's backend cannot carry them.
    control: dist.ProcessGroup | None = None
    timeout: timedelta = timedelta(minutes=30)
    _gathers: Iterator[int] = field(default_factory=itertools.count, repr=False)

    def gather(self, value: T) -> list[T]:
        """Collect every rank's value on rank 0. The other ranks get an empty list.

        It uses the store, since for a gather NCCL keeps buffers for every peer on rank 0's GPU.
        """
        number = next(self._gathers)
        self.store.set(f"gather/{number}/{self.rank}", pickle.dumps(value))  # type: ignore[arg-type]
        self.barrier()
        if self.rank != 0:
            return []
        keys = [f"gather/{number}/{rank}" for rank in range(self.size)]
        return [pickle.loads(stored) for stored in self.store.multi_get(keys)]

    @cached_property
    def checkpoint_group(self) -> dist.ProcessGroup | None:
        """The group for saving and loading checkpoints. Every rank must ask for it.

        A checkpoint's plan is gathered and scattered, so like `gather` it must avoid NCCL. The
        group is made on first use, since gloo connects each pair of ranks.
        """
        if self.backend != "nccl":
            return self.control
        try:
            group: Any = dist.new_group(backend="gloo", timeout=self.timeout)
        except RuntimeError as error:
            raise UserError(
                f"Saving needs gloo, which cannot connect the ranks ({str(error)[:200]}). Set "
                "GLOO_SOCKET_IFNAME to an interface that connects the nodes."
            ) from None
        return group  # type: ignore[no-any-return]

    def apply_timeout(self, group: dist.ProcessGroup) -> None:
        """Set our timeout on a device mesh's group, in place of NCCL's default ten minutes."""
        if self.backend in ("nccl", "gloo"):
            c10d = dist.distributed_c10d
            # Private in earlier releases of torch.
            set_timeout = getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout
            set_timeout(self.timeout, group)

    def broadcast(self, value: T) -> T:
        """Return rank 0's value on every rank."""
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def all_gather_scalar(self, value: float) -> list[float]:
        """Return every rank's number on every rank, using one all-reduce."""
        values = torch.zeros(self.size, device="cpu" if self.control else self.device)
        values[self.rank] = value
        dist.all_reduce(values, group=self.control)
        return values.tolist()

    def barrier(self) -> None:
        self.all_gather_scalar(0)

    def on_rank0(self, work: Callable[[], T]) -> T:
        """Do the work on rank 0 only. Every rank gets its result, or raises its UserError."""
        result: Any = None
        problems: tuple[str, ...] = ()
        try:
            if self.rank == 0:
                result = work()
        except UserError as error:
            problems = error.problems
        result, problems = self.broadcast((result, problems))
        if problems:
            raise UserError(*problems)
        return result  # type: ignore[no-any-return]

    def once_per_filesystem(self, make: Callable[[], Path]) -> Path:
        """Make a file or folder once for each file system, before any other rank needs it."""
        path = self.on_rank0(make)
        if self.local_rank == 0 and not path.exists():
            make()
        self.barrier()
        return path


def join_world(spec: JobSpec) -> World:
    """Claim this rank's device, and start the default process group."""
    params = RankParams.of(spec.params)
    backend = params.resolved_backend(spec)
    # Our watchdog can name the rank at fault, so the backend must not time out first.
    timeout = timedelta(seconds=max(params.hang_timeout_s, params.setup_timeout_s) + 120)
    if backend == "mpi":
        store, local_rank = join_mpi(launched_size(), timeout)
        device = _set_up_device(spec, params, local_rank)
        if device.type == "cuda":
            require_cuda_support()
        rank = dist.get_rank()
        size = launched_size()
        return World(rank, size, local_rank, device, backend, store, dist.group.WORLD, timeout)
    store, rank, size = _rendezvous()
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = _set_up_device(spec, params, local_rank)
    if backend == "xla":
        import torch_xla.distributed.xla_backend  # noqa: F401  (registers the backend)
    dist.init_process_group(
        backend,
        store=dist.PrefixStore("collectives", store),
        rank=rank,
        world_size=size,
        timeout=timeout,
        device_id=device if backend == "nccl" else None,
    )
    control: Any = None
    if backend in ("xla", "neuron"):
        control = dist.new_group(backend="gloo", timeout=timeout)
    return World(rank, size, local_rank, device, backend, store, control, timeout)


def _set_up_device(spec: JobSpec, params: RankParams, local_rank: int) -> torch.device:
    device = claim_device(spec.gpu_type, params.resolved_backend(spec), local_rank)
    if device.type == "cuda" and params.numa_binding:
        bind_to_near_cores(device)
    torch.set_num_threads(min(torch.get_num_threads(), len(usable_cores())))
    return device


def _rendezvous() -> tuple[dist.Store, int, int]:
    """Return the job's store, this process's rank and the world size."""
    if "RANK" in os.environ:
        store, rank, size = next(dist.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return dist.PrefixStore(f"llmb-{attempt}", store), rank, size
    if launched_size() > 1:
        raise UserError(
            f"{socket.gethostname()} was started by mpirun or srun, but the backend is not mpi. "
            "Set backend=mpi, or start the ranks with torchrun."
        )
    return dist.HashStore(), 0, 1
