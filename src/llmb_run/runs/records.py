"""Loading and saving the launcher's stored records.

Every record is a JSON object with a `schema_version`, declared as a dataclass or a TypedDict.
Loading reads it within limits, upgrades it to the current format and validates it.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.config import ExtraValues
from pydantic_core import CoreConfig, SchemaValidator, from_json

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import (
    MAX_RECORD_BYTES,
    Json,
    has_too_many_values,
    parse_json,
    read_json,
    write_json,
)
from llmb_run.contract.records import upgrade

_T = TypeVar("_T")
_DEFAULT_FIX = "Restore it or remove it."


def load(path: Path, declared: type[_T], fix: str = _DEFAULT_FIX, version: int = 1) -> _T:
    """Load a record that must exist. `fix` says what to do if it is missing or damaged."""
    record = load_if_present(path, declared, fix, version)
    if record is None:
        raise UserError(f"{path} is missing. {fix}")
    return record


def load_if_present(
    path: Path | str,
    declared: type[_T],
    fix: str = _DEFAULT_FIX,
    version: int = 1,
    strict: bool = False,
) -> _T | None:
    """Load a record, or return None if there is no such file. Raises as `read_fields` does."""
    try:
        return validate(read_fields(path, version), declared, path, fix, strict)
    except FileNotFoundError:
        return None


def save(path: Path, record: object, version: int = 1, durable: bool = False) -> None:
    """Store a dataclass or a mapping atomically."""
    fields = record if isinstance(record, Mapping) else vars(record)
    write_json(path, {"schema_version": version, **fields}, durable)


def read_fields(path: Path | str, version: int = 1, max_bytes: int = MAX_RECORD_BYTES) -> Json:
    """Return a record's fields in the current format, without validating them.

    Raises FileNotFoundError if there is no such file, and UserError for any other problem:
    LaterRelease or Unreadable if the file itself may be intact.
    """
    stored = read_json(path, version, _parse, max_bytes)
    upgrade.record(str(path), stored)
    return stored


def validate(
    stored: Json,
    declared: type[_T],
    path: Path | str,
    fix: str = _DEFAULT_FIX,
    strict: bool = False,
) -> _T:
    """Build a record from its fields. With `strict`, no value is converted to another type."""
    try:
        return build(stored, declared, strict)
    except ValidationError as error:
        name = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{path} is damaged ({name} is missing or invalid). {fix}") from None


def build(stored: Json, declared: type[_T], strict: bool, allow_unknown: bool = True) -> _T:
    """Like `validate`, but raises pydantic's ValidationError, which lists every problem."""
    record: _T = _validator(declared, strict, allow_unknown).validate_python(stored)  # type: ignore[arg-type]
    return record


@cache
def _validator(declared: Any, strict: bool, allow_unknown: bool) -> SchemaValidator:
    extra: ExtraValues = "ignore" if allow_unknown else "forbid"
    config = ConfigDict(strict=strict, allow_inf_nan=False, extra=extra)
    # A dataclass takes pydantic's settings only from a type around it, hence the None.
    schema = TypeAdapter(declared | None, config=config).core_schema
    _allow_dicts(schema)
    return SchemaValidator(schema, CoreConfig(strict=strict, allow_inf_nan=False))


def _allow_dicts(part: Any) -> None:
    """Let each dataclass in a schema be built from a dict, which strict mode would refuse."""
    if isinstance(part, dict):
        if part.get("type") == "dataclass":
            part["strict"] = False
        part = list(part.values())
    for inner in part if isinstance(part, list) else ():
        _allow_dicts(inner)


def _parse(data: bytes) -> Any:
    """Parse with pydantic where possible, which is faster: `jobs` reads thousands of records."""
    try:
        return parse_json(data) if has_too_many_values(data) else from_json(data)
    except ValueError:
        return parse_json(data)  # also accepts a byte order mark, and bytes that were not UTF-8
