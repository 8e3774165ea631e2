"""Keeping a large result small in memory, so that hundreds of them can be held at once."""

import pickle
import zlib
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any

from llmb_run.contract.records.result import Rank, Result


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
    node_checks = _PackedField()
    measurements = _PackedField()

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        # Every listing asks for these, and should not have to unpack all ranks.
        self._slow: list[Rank]
        vars(self)["_slow"] = Result(**values).ranks_found_slow()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Result):
            return NotImplemented
        return all(
            getattr(self, field.name) == getattr(other, field.name) for field in fields(self)
        )

    def ranks_found_slow(self) -> list[Rank]:
        return list(self._slow)


# Enough for one result, so that a loop over `result.ranks[n]` unpacks once.
@lru_cache(maxsize=4)
def _unpack(packed: _Packed) -> Any:
    return pickle.loads(zlib.decompress(packed.data))
