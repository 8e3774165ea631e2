"""Support for sending from GPU memory, shared by both MPI backends."""

import ctypes
from functools import cache

# Pieces keep MPI's 32-bit counts in range.
DEVICE_PIECE_BYTES = 256 * 2**20


@cache
def is_cuda_aware(extension: str) -> bool:
    """Whether the MPI library that this extension module links can read a GPU's memory."""
    # A library without this query has no such support.
    query = getattr(ctypes.CDLL(extension), "MPIX_Query_cuda_support", None)
    return bool(query and query())
