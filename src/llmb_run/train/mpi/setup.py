"""Starts the process group over MPI, with our mpi4py backend or, failing that, torch's."""

import ctypes
import importlib.util
import os
import socket
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from llmb_run.contract.errors import UserError
from llmb_run.train.mpi.cuda import DEVICE_PIECE_BYTES, is_cuda_aware

_LOCAL_RANK_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def join_mpi(expected_size: int, timeout: timedelta) -> tuple[dist.Store, int]:
    """Start the default process group over MPI. Returns a store and the local rank."""
    if dist.is_mpi_available() and not importlib.util.find_spec("mpi4py"):
        dist.init_process_group("mpi", timeout=timeout)
    else:
        from llmb_run.train.mpi.backend import init_process_group

        init_process_group(timeout)
    if dist.get_world_size() != expected_size:
        raise UserError(
            f"{expected_size} ranks were started, but MPI sees {dist.get_world_size()}. Start them "
            "with mpirun or `srun --mpi=pmix`; under torchrun, set backend=auto."
        )
    return _connect_store(), _local_rank()


def _connect_store() -> dist.Store:
    """Connect a TCP store, which the watchdog needs because it must work while MPI is stuck."""
    store = None
    address = [("", 0)]
    if dist.get_rank() == 0:
        host = os.environ.get("MASTER_ADDR") or socket.gethostbyname(socket.gethostname())
        store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        address = [(host, store.port)]
    dist.broadcast_object_list(address, device=torch.device("cpu"))
    return store or dist.TCPStore(*address[0])


def _local_rank() -> int:
    for name in _LOCAL_RANK_VARIABLES:
        if name in os.environ:
            return int(os.environ[name])
    return 0


def require_cuda_support() -> None:
    """Refuse to use GPUs with torch's MPI backend unless MPI is CUDA-aware.

    DDP itself sends a few tensors from the GPU, which that backend cannot stage through the host.
    """
    if dist.get_backend() == "mpi" and not is_cuda_aware(torch._C.__file__):
        raise UserError(
            "This MPI is not CUDA-aware, so torch's MPI backend cannot train on GPUs. Install "
            "mpi4py, or set backend=auto."
        )


def leave_mpi() -> None:
    """Finalize MPI. Otherwise MPI would treat this rank's exit as a crash."""
    if dist.get_backend() == "mpi":
        ctypes.CDLL(torch._C.__file__).MPI_Finalize()
    else:
        sys.modules["mpi4py.MPI"].Finalize()


def reduce_bucket(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average a DDP bucket in fp32 pieces.

    This is the hook for torch's MPI backend, which may lack half types and has 32-bit counts.
    """
    gradients = bucket.buffer().div_(dist.get_world_size())
    for piece in gradients.split(DEVICE_PIECE_BYTES // 4):
        in_fp32 = piece.float()
        if in_fp32.is_cuda:  # MPI is not aware of CUDA streams, and would read too soon
            torch.cuda.current_stream().synchronize()
        dist.all_reduce(in_fp32)
        piece.copy_(in_fp32)
    future = torch.futures.Future[torch.Tensor]()
    future.set_result(gradients)
    return future
