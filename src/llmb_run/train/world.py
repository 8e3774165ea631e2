"""This process's place among the ranks, and the few things that they tell each other."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from llmb_run.contract.errors import UserError
from llmb_run.contract.ranks import RankParams
from llmb_run.contract.spec import JobSpec
from llmb_run.train.device import claim_device, usable_cores
from llmb_run.train.mpi import join_mpi

T = TypeVar("T")
_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)


def launched_size() -> int:
    names = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
    return next((int(os.environ[name]) for name in names if name in os.environ), 0) or 1


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    device: torch.device
    backend: str
    store: dist.Store
    # For objects and checkpoints, on the host, where the device's memory may be out of reach.
    control: dist.ProcessGroup | None = None

    def gather(self, value: T) -> list[T]:
        """Rank 0 gets every rank's value; the others get an empty list."""
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self.control)
        return values

    def share(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def numbers(self, value: float) -> list[float]:
        """Every rank's number, on every rank, by one all-reduce."""
        values = torch.zeros(self.size, device="cpu" if self.control else self.device)
        values[self.rank] = value
        dist.all_reduce(values, group=self.control)
        return values.tolist()

    def barrier(self) -> None:
        self.numbers(0)

    def on_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. Its result, or its refusal, reaches every rank."""
        result: Any = None
        problems: tuple[str, ...] = ()
        try:
            result = work() if self.rank == 0 else None
        except UserError as error:
            problems = error.problems
        shared, problems = self.share((result, problems))
        if problems:
            raise UserError(*problems)
        return shared  # type: ignore[no-any-return]

    def once(self, make: Callable[[], Path]) -> Path:
        """Make a file or folder once for each file system, before any other rank needs it."""
        path = self.on_first(make)
        if self.local_rank == 0 and not path.exists():
            make()
        self.barrier()
        return path


def join_world(spec: JobSpec) -> World:
    params = RankParams.of(spec.params)
    backend = params.resolved_backend(spec)
    torch.set_num_threads(min(torch.get_num_threads(), len(usable_cores())))
    # Our watchdog can name the rank at fault, so the backend must not give up before it.
    timeout = timedelta(seconds=max(params.hang_timeout_s, params.setup_timeout_s) + 120)
    if backend == "mpi":
        store, local_rank = join_mpi(launched_size(), timeout)
        device = claim_device(spec.gpu_type, backend, local_rank)
        return World(
            dist.get_rank(), launched_size(), local_rank, device, backend, store, dist.group.WORLD
        )
    store, rank, size = _rendezvous()
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = claim_device(spec.gpu_type, backend, local_rank)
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
    foreign = backend in ("xla", "neuron")
    control: Any = dist.new_group(backend="gloo", timeout=timeout) if foreign else None
    return World(rank, size, local_rank, device, backend, store, control)


def _rendezvous() -> tuple[dist.Store, int, int]:
    if "RANK" in os.environ:
        store, rank, size = next(dist.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return dist.PrefixStore(f"llmb-{attempt}", store), rank, size
    if launched_size() > 1:
        raise UserError(
            f"{socket.gethostname()} was started by mpirun or srun, but not for backend=mpi. "
            "Set that backend, or start the ranks with torchrun."
        )
    return dist.HashStore(), 0, 1
