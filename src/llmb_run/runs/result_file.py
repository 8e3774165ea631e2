"""Reading a run's result.json."""

import contextlib
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import read_json
from llmb_run.contract.result import RESULT_FILE, SCHEMA_VERSION, Result
from llmb_run.contract.summary import with_implied_reports


def read_result(folder: Path) -> Result | None:
    """A run directory's result, if it has one. Fields that are newer than the run are filled in."""
    try:
        result = _read_result(f"{folder}/{RESULT_FILE}")
    except FileNotFoundError:
        return None
    if result.measurements or result.findings:
        return result
    return with_implied_reports(result)  # it may be older than those two fields


def _read_result(path: str) -> Result:
    # Straight from the bytes takes half the time, which counts over thousands of runs.
    with open(path, "rb", buffering=0) as file, contextlib.suppress(ValidationError):  # noqa: PTH123
        result = _result_reader().validate_json(file.read())
        if result.schema_version == SCHEMA_VERSION:
            return result
    # This way takes all that Python's JSON does, and tells a damaged file from a later release's.
    try:
        return _result_reader().validate_python(read_json(path, SCHEMA_VERSION))
    except ValidationError as error:
        name = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{path} is damaged ({name} is missing or of the wrong type).") from None


@cache
def _result_reader() -> TypeAdapter[Result]:
    return TypeAdapter(Result)
