"""Keeping a large result small in memory, so that hundreds of them can be held at once."""

import pickle
import zlib
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any

from llmb_run.contract.records.result import Result

# A result with more ranks and measurements than this is kept compressed.
_MAX_UNPACKED = 512


@dataclass(frozen=True)
class _Packed:
    data: bytes


class _PackedField:
    """A field that is stored compressed, and unpacked whenever it is read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, result: Result, value: object) -> None:
        if value:
            value = _Packed(zlib.compress(pickle.dumps(value), level=1))
        vars(result)[self._name] = value

    def __get__(self, result: Result, owner: type) -> Any:
        value = vars(result)[self._name]
        return _unpack(value) if isinstance(value, _Packed) else value


class PackedResult(Result):
    """A Result whose fields that grow with the scale take about a tenth of the memory.

    They read as they do in any Result. Only `vars` shows the difference.
    """

    nodes = _PackedField()
    ranks = _PackedField()
    measurements = _PackedField()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Result):
            return NotImplemented
        return all(
            getattr(self, field.name) == getattr(other, field.name) for field in fields(self)
        )


def compact(result: Result) -> Result:
    """Return the same result, compressed in memory if it is large."""
    if len(result.ranks) + len(result.measurements) <= _MAX_UNPACKED:
        return result
    return PackedResult(**vars(result))


# Enough for one result, so that a loop over `result.ranks[n]` unpacks once.
@lru_cache(maxsize=4)
def _unpack(packed: _Packed) -> Any:
    return pickle.loads(zlib.decompress(packed.data))
