"""Reading a run's result.json, and keeping a large result small in memory."""

import pickle
import zlib
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from llmb_run.contract.errors import LaterRelease, UserError
from llmb_run.contract.files import Unreadable, damaged
from llmb_run.contract.json_types import MAX_NUMBER
from llmb_run.contract.records.result import RESULT_FILE, SCHEMA_VERSION, Result
from llmb_run.runs import records

# A result with more ranks and measurements than this is kept compressed.
_MAX_UNPACKED = 512


def read_result(folder: Path) -> Result | None:
    """Return a run directory's result, if it has one. Raises UserError if the file is unusable."""
    path = f"{folder}/{RESULT_FILE}"
    result = records.load_if_present(path, Result, version=SCHEMA_VERSION, strict=True)
    if result is None:
        return None
    if not _has_possible_figures(result):
        raise damaged(path, "it holds an impossible count, time or rate")
    return compact(result)


def check_replaceable(folder: Path) -> None:
    """Raise if result.json must not be replaced or removed. A damaged one may be.

    Raises LaterRelease for a higher version or an unknown field, and Unreadable if the file cannot
    be opened.
    """
    path = folder / RESULT_FILE
    try:
        stored = records.read_fields(path, SCHEMA_VERSION)
        records.build(stored, Result, strict=False, allow_unknown=False)
    except (LaterRelease, Unreadable):
        raise
    except (FileNotFoundError, UserError):
        return
    except ValidationError as error:
        if any(problem["type"] == "unexpected_keyword_argument" for problem in error.errors()):
            raise LaterRelease(
                f"{path} has fields from a later llmb-run. Upgrade to replace it."
            ) from None


def _has_possible_figures(result: Result) -> bool:
    times = result.step_time_s
    if times.mean is not None and (times.p95 is None or times.mean <= 0):
        return False
    counts = (result.world_size, result.timed_steps)
    rates = (result.samples_per_s, result.tokens_per_s, result.tflops_per_device, result.mfu)
    groups = (result.step_breakdown_s, result.checkpoint, result.time_breakdown_s)
    parts = [
        part for group in (*groups, *result.recoveries) if group for part in vars(group).values()
    ]
    others = (times.mean, times.stdev, result.peak_memory_gb, result.goodput)
    for figure in (*counts, *rates, *parts, *others):
        if figure is not None and not 0 <= figure < MAX_NUMBER:
            return False
    return all(abs(item.value) < MAX_NUMBER for item in result.measurements)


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
