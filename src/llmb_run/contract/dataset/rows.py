"""One row of a data set, with its location for messages."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from llmb_run.contract.errors import UserError

# The maximum length of a row, in characters. A million tokens take about four million.
MAX_ROW = 16_000_000


class BadRow(Exception):
    """One row cannot be used. The message says why, and the row is skipped."""


@dataclass(frozen=True)
class Row:
    """One row of a data set, and where it is: a file and line, or a source and row number."""

    where: str
    # A BadRow if the row could not be parsed.
    value: Any

    def fields(self) -> dict[str, Any]:
        """Return the row's fields by name. Raise BadRow if it has none."""
        if isinstance(self.value, BadRow):
            raise self.value
        if isinstance(self.value, list):
            raise BadRow(f"it is not a JSON object, but a list of {len(self.value):,} item(s)")
        if not isinstance(self.value, dict):
            raise BadRow("it is not a JSON object")
        return self.value


def is_text(value: Any) -> bool:
    """Return whether a value is a number, or text that is not blank."""
    return isinstance(value, str | int | float) and bool(str(value).strip())


def text_field(fields: dict[str, Any], *names: str) -> str:
    """Return the text of the first of these fields that has any. Raise BadRow if none has."""
    for name in names:
        if is_text(fields.get(name)):
            return str(fields[name])
    raise BadRow(f"it has no text in {' or '.join(f'`{name}`' for name in names)}")


def numbered(source: str, values: Iterable[Any]) -> Iterator[Row]:
    """Yield the values as numbered rows, for a source that has no line numbers."""
    for number, value in enumerate(values, 1):
        where = f"{source}, row {number}"
        if isinstance(value, dict):
            texts = [field for field in value.values() if isinstance(field, str)]
            if sum(map(len, texts)) > MAX_ROW:
                raise too_long(where)
        yield Row(where, value)


def too_long(where: str) -> UserError:
    """Return the error for a row of more than MAX_ROW characters."""
    return UserError(
        f"{where}: the row is longer than {MAX_ROW:,} characters. Split it or remove it."
    )
