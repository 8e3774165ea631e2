"""A process group on mpi4py, for the torch builds that have no MPI backend."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from mpi4py import MPI
from torch._C._distributed_c10d import _create_work_from_future

from llmb_run.contract.errors import UserError
from llmb_run.train.mpi.cuda import DEVICE_PIECE_BYTES, is_cuda_aware

# Pieces keep MPI's 32-bit counts in range, and its scratch buffers in the CPU's cache.
HOST_PIECE_BYTES = 4 * 2**20
_TYPES = {
    torch.float64: MPI.DOUBLE,
    torch.float32: MPI.FLOAT,
    torch.int64: MPI.INT64_T,
    torch.int32: MPI.INT32_T,
    torch.int8: MPI.INT8_T,
    torch.uint8: MPI.UINT8_T,
}
_OPERATIONS = {
    dist.ReduceOp.SUM: MPI.SUM,
    dist.ReduceOp.AVG: MPI.SUM,
    dist.ReduceOp.MAX: MPI.MAX,
    dist.ReduceOp.MIN: MPI.MIN,
    dist.ReduceOp.PRODUCT: MPI.PROD,
}
_HALF_OPERATIONS = {
    dist.ReduceOp.SUM: torch.add,
    dist.ReduceOp.AVG: torch.add,
    dist.ReduceOp.MAX: torch.maximum,
    dist.ReduceOp.MIN: torch.minimum,
    dist.ReduceOp.PRODUCT: torch.mul,
}


def init_process_group(timeout: timedelta) -> None:
    """Register this backend as `mpi4py`, and start the default group on it."""
    dist.Backend.register_backend("mpi4py", _new_group, devices=["cpu", "cuda"])
    dist.init_process_group(
        "mpi4py",
        store=dist.HashStore(),
        rank=MPI.COMM_WORLD.rank,
        world_size=MPI.COMM_WORLD.size,
        timeout=timeout,
    )


def _new_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroup:
    if size != MPI.COMM_WORLD.size:
        raise UserError("The mpi4py backend has no subgroups. Set backend=auto.")
    return MpiGroup(rank, size)


class MpiGroup(dist.ProcessGroup):
    """torch's process group interface on MPI's world. Every call is complete when it returns."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._comm = MPI.COMM_WORLD

    def getBackendName(self) -> str:
        return "mpi4py"

    def allreduce(self, tensors: Sequence[torch.Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        kind = opts.reduceOp.op if opts else dist.ReduceOp.SUM
        for tensor in tensors:
            is_native = tensor.dtype in _TYPES
            if is_native:
                datatype = _TYPES[tensor.dtype]
                operation = _OPERATIONS[kind]
            else:
                datatype = MPI.UINT16_T
                operation = _half_operation(tensor.dtype, kind)
            # A custom operation runs on the host, so its data must be there.
            for buffer in _buffers(tensor, on_device=is_native):
                self._comm.Allreduce(MPI.IN_PLACE, (buffer, datatype), operation)
            if kind == dist.ReduceOp.AVG:
                tensor.div_(self._comm.size)
        return _done(tensors)

    def broadcast(self, tensors: Sequence[torch.Tensor], opts: Any) -> dist.Work:  # type: ignore[override]
        for tensor in tensors:
            for buffer in _buffers(tensor, on_device=True):
                self._comm.Bcast((buffer, MPI.BYTE), opts.rootRank)
        return _done(tensors)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        for parts, local in zip(outputs, inputs, strict=True):
            sent = _bytes(local.cpu().contiguous())
            for start in range(0, len(sent), HOST_PIECE_BYTES):
                piece = sent[start : start + HOST_PIECE_BYTES]
                received = piece.new_empty(len(parts), len(piece))
                self._comm.Allgather(piece.numpy(), received.numpy())
                for part, row in zip(parts, received, strict=True):
                    _bytes(part)[start : start + len(piece)] = row
        return _done(outputs)

    def all_gather_single(self, output: torch.Tensor, local: Any, opts: Any = None) -> dist.Work:
        return self.allgather([output.view(self._comm.size, -1).unbind()], [local])

    # The same call, as earlier releases of torch name it.
    _allgather_base = all_gather_single  # type: ignore[assignment]

    def gather(self, outputs: Any, inputs: Any, opts: Any) -> dist.Work:  # type: ignore[override]
        received = self._comm.gather(inputs[0].cpu(), root=opts.rootRank)
        if received:  # only on the root
            for part, value in zip(outputs[0], received, strict=True):
                part.copy_(value)
        return _done(outputs)

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> dist.Work:  # type: ignore[override]
        parts = [part.cpu() for part in inputs[0]] if self._comm.rank == opts.rootRank else None
        outputs[0].copy_(self._comm.scatter(parts, root=opts.rootRank))
        return _done(outputs)

    def send(self, tensors: Sequence[torch.Tensor], peer: int, tag: int) -> dist.Work:
        for buffer in _buffers(tensors[0], on_device=True):
            self._comm.Send((buffer, MPI.BYTE), peer, tag)
        return _done(tensors)

    def recv(self, tensors: Sequence[torch.Tensor], peer: int, tag: int) -> dist.Work:
        for buffer in _buffers(tensors[0], on_device=True):
            self._comm.Recv((buffer, MPI.BYTE), peer, tag)
        return _done(tensors)

    def barrier(self, opts: Any = None) -> dist.Work:
        self._comm.Barrier()
        return _done([])


def _buffers(tensor: torch.Tensor, on_device: bool) -> Iterator[MPI.buffer]:
    """Yield the tensor's memory in pieces. What MPI writes to them ends up in the tensor."""
    direct = tensor.is_cuda and on_device and is_cuda_aware(MPI.__file__)
    dense = tensor.contiguous()
    for piece in _bytes(dense).split(DEVICE_PIECE_BYTES if direct else HOST_PIECE_BYTES):
        staged = piece if direct else piece.cpu()
        if direct:  # MPI is not aware of CUDA streams
            torch.cuda.current_stream().synchronize()
        yield MPI.buffer.fromaddress(staged.data_ptr(), len(staged))
        if staged is not piece:
            piece.copy_(staged)
    if dense is not tensor:
        tensor.copy_(dense)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(-1).view(torch.uint8)


@cache
def _half_operation(dtype: torch.dtype, kind: Any) -> MPI.Op:
    """Create a reduction for fp16 or bf16, for which MPI has no types."""
    if dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"MPI cannot reduce {dtype}.")

    def combine(incoming: Any, accumulated: Any, datatype: MPI.Datatype) -> None:
        if len(accumulated):
            total = torch.frombuffer(accumulated, dtype=dtype)
            _HALF_OPERATIONS[kind](total, torch.frombuffer(incoming, dtype=dtype), out=total)  # type: ignore[operator]

    return MPI.Op.Create(combine, commute=True)


def _done(result: Any) -> dist.Work:
    """Return a completed Work that holds this result."""
    future = torch.futures.Future[Any]()
    future.set_result(result)
    return _create_work_from_future(future)
