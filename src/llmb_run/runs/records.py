"""Loading and saving the launcher's stored records.

Every record is a JSON object with a `schema_version`, declared as a dataclass or a TypedDict.
Loading reads it within limits, upgrades it to the current format and validates it.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_json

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
    reader = _reader(declared, allow_unknown)  # type: ignore[arg-type]
    record: _T
    if strict:
        # Pydantic builds a dataclass strictly only from JSON text.
        try:
            record = reader.validate_json(to_json(stored), strict=True)
            return record
        except PydanticSerializationError:  # a path or a name that was not UTF-8
            text = json.dumps(stored, ensure_ascii=False).encode(errors="replace")
            reader.validate_json(text, strict=True)
    record = reader.validate_python(stored)
    return record


@cache
def _reader(declared: Any, allow_unknown: bool) -> TypeAdapter[Any]:
    config = ConfigDict(allow_inf_nan=False, extra="ignore" if allow_unknown else "forbid")
    # A dataclass takes pydantic's settings only from a type around it, hence the None.
    return TypeAdapter(declared | None, config=config)


def _parse(data: bytes) -> Any:
    """Parse with pydantic where possible, which is faster: `jobs` reads thousands of records."""
    try:
        return parse_json(data) if has_too_many_values(data) else from_json(data)
    except ValueError:
        return parse_json(data)  # also accepts a byte order mark, and bytes that were not UTF-8
