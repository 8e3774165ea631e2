"""Reading a run's result.json."""

import contextlib
import json
from dataclasses import replace
from functools import cache
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter, ValidationError

from llmb_run.contract.errors import LaterRelease, UserError
from llmb_run.contract.files import Json, read_json
from llmb_run.contract.json_types import MAX_NUMBER
from llmb_run.contract.reading import Unreadable, damaged, has_too_many_values, read_stored_bytes
from llmb_run.contract.records.node_checks import NodeChecks
from llmb_run.contract.records.result import RESULT_FILE, SCHEMA_VERSION, Result
from llmb_run.contract.records.summary import with_implied_reports
from llmb_run.contract.secrets.forms import form_spans, hidden
from llmb_run.contract.secrets.masking import masked_texts, secret_values, unmistakable, value_spans
from llmb_run.runs.packed_result import PackedResult
from llmb_run.runs.record import secrets_in_clear

# A result with more ranks and measurements than this is kept compressed.
_MAX_UNPACKED = 512


def read_result(folder: Path) -> Result | None:
    """A run directory's result, if it has one. Fields that are newer than the run are filled in.

    Raises UserError for anything that is wrong with the file.
    """
    path = f"{folder}/{RESULT_FILE}"
    try:
        result = _read_result(path)
    except FileNotFoundError:
        return None
    if not _has_possible_figures(result):
        raise damaged(path, "it holds a count, a time or a rate that no run can have")
    if not result.measurements and not result.findings:
        result = with_implied_reports(result)  # it may be older than those two fields
    return compact(_without_secrets(result, folder))


def _without_secrets(result: Result, folder: Path) -> Result:
    """An earlier release stored some kinds of secrets in clear."""
    if result.invalid_reason or result.findings:
        values = unmistakable({*secrets_in_clear(folder), *secret_values(result.environment)})

        def mask(text: str) -> str:
            return hidden(text, [*form_spans(text), *value_spans(text, values)])

        result = replace(
            result,
            invalid_reason=result.invalid_reason and mask(result.invalid_reason),
            findings=[replace(item, message=mask(item.message)) for item in result.findings],
        )
    result.environment.update(masked_texts(result.environment))
    return result


def compact(result: Result) -> Result:
    """The same result, compressed in memory if it is large."""
    if len(result.ranks) + len(result.measurements) <= _MAX_UNPACKED:
        return result
    return PackedResult(**vars(result))


def check_replaceable(folder: Path) -> None:
    """Raise if result.json must be neither replaced nor removed. A damaged one may be.

    LaterRelease is for a higher version or a field that we do not know, and Unreadable for a file
    whose version we cannot see.
    """
    path = folder / RESULT_FILE
    try:
        stored = read_json(path, SCHEMA_VERSION)
    except (LaterRelease, Unreadable):
        raise
    except (FileNotFoundError, UserError):
        return
    try:
        _reader(allow_unknown=False).validate_python(stored)
    except ValidationError as error:
        if any(problem["type"] == "unexpected_keyword_argument" for problem in error.errors()):
            raise LaterRelease(
                f"{path} has fields of a later llmb-run that would be lost. Upgrade to replace it."
            ) from None


def _read_result(path: str) -> Result:
    data = read_stored_bytes(path)
    # Straight from the bytes takes half the time, which counts over thousands of runs.
    if not has_too_many_values(data):
        with contextlib.suppress(ValidationError):
            result = _reader().validate_json(data, strict=True)
            if result and result.schema_version == SCHEMA_VERSION:
                return result
    # This way takes all that Python's JSON does, and tells a damaged file from a later release's.
    return _validated(read_json(path, SCHEMA_VERSION), path)


def _validated(stored: Json, path: str) -> Result:
    try:
        # Only from JSON does pydantic build a dataclass strictly, and that must be UTF-8.
        text = json.dumps(stored, ensure_ascii=False).encode(errors="replace")
        _reader().validate_json(text, strict=True)
        result = _reader().validate_python(stored)
    except ValidationError as error:
        name = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{path} is damaged ({name} is missing or of the wrong type).") from None
    assert result is not None
    return result


def _has_possible_figures(result: Result) -> bool:
    times = result.step_time_s
    if times.mean is not None and (times.p95 is None or times.mean <= 0):
        return False
    counts = (result.world_size, result.timed_steps)
    rates = (result.samples_per_s, result.tokens_per_s, result.tflops_per_device, result.mfu)
    parts = vars(result.step_breakdown_s).values() if result.step_breakdown_s else ()
    for figure in (*counts, *rates, *parts, times.mean, times.stdev, result.peak_memory_gb):
        if figure is not None and not 0 <= figure < MAX_NUMBER:
            return False
    try:
        NodeChecks.of(result)
    except OverflowError:
        return False
    return all(abs(item.value) < MAX_NUMBER for item in result.measurements)


@cache
def _reader(allow_unknown: bool = True) -> TypeAdapter[Result | None]:
    # A dataclass takes pydantic's settings only from a type around it, hence the None.
    config = ConfigDict(allow_inf_nan=False, extra="ignore" if allow_unknown else "forbid")
    return TypeAdapter(Result | None, config=config)
