"""The JSON writer. It imports little, since a dry run uses it."""

import json
from collections.abc import Iterator
from typing import Literal

from llmb_run.contract.files import to_json

# `json` indents in pure Python, which takes seconds for a large value. The last two avoid that.
JsonLayout = Literal["indented", "one line", "line per item"]
_MAX_INDENTED_ITEMS = 200


def json_pieces(value: object, layout: JsonLayout = "indented") -> Iterator[str]:
    """Yield the JSON text of plain values and dataclasses, ending in a newline.

    A list is yielded item by item, since hundreds of large jobs take gigabytes as one string.
    """
    if layout == "line per item":
        yield _with_line_per_item(value)
    elif not isinstance(value, list) or not value:
        yield to_json(value, indent=2 if layout == "indented" else None)
    elif len(value) > _MAX_INDENTED_ITEMS:
        yield from _list_pieces(map(to_json, value), "[", ", ", "]")
    else:
        indented = (to_json(item, indent=2).replace("\n", "\n  ") for item in value)
        yield from _list_pieces(indented, "[\n  ", ",\n  ", "\n]")
    yield "\n"


def _list_pieces(items: Iterator[str], opening: str, separator: str, closing: str) -> Iterator[str]:
    yield opening + next(items)
    for item in items:
        yield separator + item
    yield closing


def _with_line_per_item(record: object) -> str:
    """Write a dataclass with one line for each field, and for each item of a list field."""
    encode = json.JSONEncoder(default=vars).encode
    lines = []
    for name, value in vars(record).items():
        if isinstance(value, list) and value:
            text = "[\n    " + ",\n    ".join(map(encode, value)) + "\n  ]"
        else:
            text = encode(value)
        lines.append(f'  "{name}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}"
