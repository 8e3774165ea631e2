"""Reading the records that `accept` and `tune` keep of their progress."""

from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import read_json

_T = TypeVar("_T")


def read_typed(path: Path, declared: type[_T], schema_version: int, fix: str) -> _T:
    """Read a record as this dataclass. `fix` says what to do about one that is lost or damaged."""
    try:
        return TypeAdapter(declared).validate_python(read_json(path, schema_version))
    except FileNotFoundError:
        raise UserError(f"{path} is missing. {fix}") from None
    except ValidationError as error:
        name = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{path} is damaged ({name} is missing or wrong). {fix}") from None
