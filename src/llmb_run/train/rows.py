"""Reading the rows of a data set one at a time, each with its location for messages."""

import gzip
import io
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from llmb_run.contract.errors import UserError
from llmb_run.contract.reading import MAX_DEPTH, TOO_DEEP, is_too_deep
from llmb_run.contract.text import open_text
from llmb_run.train.hub import explained

_SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet", ".gz")
_OPENING_CHARACTERS = 4096
_CHUNK_CHARACTERS = 1 << 16
# In characters. A context of a million tokens takes about four million.
_LONGEST_ROW = 16_000_000


class BadRow(Exception):
    """One row cannot be used. The message says why, and the row is skipped."""


@dataclass(frozen=True)
class Row:
    """One row of a data set, and where it is: a file and line, or a source and row number."""

    where: str
    # A BadRow where the row could not even be read.
    value: Any

    def fields(self) -> dict[str, Any]:
        """The row's fields by name. Raises BadRow if it has none."""
        if isinstance(self.value, BadRow):
            raise self.value
        if not isinstance(self.value, dict):
            raise BadRow("it is not a JSON object")
        return self.value


def text_field(fields: dict[str, Any], *names: str) -> str:
    """The first of these fields that holds text."""
    for name in names:
        value = fields.get(name)
        if isinstance(value, str | int | float) and str(value).strip():
            return str(value)
    raise BadRow(f"it has no text in {' or '.join(f'`{name}`' for name in names)}")


def read_rows(source: str, config: str = "default") -> Iterator[Row]:
    """The training rows of a hub data set, a `save_to_disk` folder, a data file or a folder."""
    path = Path(source)
    if not path.exists():
        yield from _numbered(source, open_hub_dataset(source, config))
    elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        from datasets import load_from_disk

        with explained("data set", source):
            saved = load_from_disk(source)
        yield from _numbered(source, _training_split(source, saved))
    elif path.is_dir():
        for file in files_in(path, _SUFFIXES):
            yield from read_rows(str(file))
    elif path.suffix.lower() == ".parquet":
        yield from _numbered(source, _parquet_rows(path))
    else:
        yield from _json_rows(path)


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """A folder's data files. If some are named `train*`, only those."""
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in suffixes
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not files:
        raise UserError(f"{folder} holds no {', '.join(suffixes)} file. Name one as `dataset`.")
    return [path for path in files if path.name.startswith("train")] or files


def open_hub_dataset(name: str, config: str) -> Any:
    """The training split of a hub data set, downloaded if need be."""
    from datasets import load_dataset

    with explained("data set", name):
        splits = load_dataset(name, None if config == "default" else config)
    return _training_split(name, splits)


def _training_split(source: str, dataset: Any) -> Any:
    if not isinstance(dataset, dict):
        return dataset
    if "train" not in dataset and len(dataset) > 1:
        raise UserError(f"{source} has no split named train, only {', '.join(dataset)}.")
    if "train" in dataset:
        return dataset["train"]
    return next(iter(dataset.values()))


def _numbered(source: str, values: Any) -> Iterator[Row]:
    for number, value in enumerate(values, 1):
        where = f"{source}, row {number}"
        if isinstance(value, dict):
            texts = [field for field in value.values() if isinstance(field, str)]
            if sum(map(len, texts)) > _LONGEST_ROW:
                raise _too_long(where)
        yield Row(where, value)


def _too_long(where: str) -> UserError:
    return UserError(
        f"{where}: the row is longer than {_LONGEST_ROW:,} characters. Split it or remove it."
    )


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import parquet

    with explained("data set", str(path)):
        for batch in parquet.ParquetFile(path).iter_batches(256):
            yield from batch.to_pylist()


def _json_rows(path: Path) -> Iterator[Row]:
    with _open(path) as file:
        # The opening is passed on, not read again, since a pipe cannot go back.
        opening = file.read(_OPENING_CHARACTERS)
        if opening.lstrip().startswith("[") and path.suffix.lower() != ".jsonl":
            yield from _numbered(str(path), _array_items(path, opening, file))
            return
        first_lines = io.StringIO(opening + file.readline(_LONGEST_ROW + 1))
        other_lines = iter(lambda: file.readline(_LONGEST_ROW + 1), "")
        for number, line in enumerate(itertools.chain(first_lines, other_lines), 1):
            if len(line.removesuffix("\n")) > _LONGEST_ROW:
                raise _too_long(f"{path}:{number}")
            # Concatenated files have a BOM wherever one of them began.
            if line := line.lstrip("\ufeff").strip():
                yield Row(f"{path}:{number}", _parsed(line))


def _open(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig", errors="surrogateescape")
    return open_text(path, errors="surrogateescape")


def _parsed(line: str) -> Any:
    try:
        line.encode()
        return _unless_too_deep(json.loads(line, strict=False), line)
    except UnicodeError:
        return BadRow("it is not UTF-8")
    except RecursionError:
        return BadRow(TOO_DEEP)
    except ValueError as error:
        return BadRow(f"it is not valid JSON ({getattr(error, 'msg', 'a number is too long')})")


def _unless_too_deep(value: Any, text: str) -> Any:
    if text.count("[") + text.count("{") > MAX_DEPTH and is_too_deep(value):
        return BadRow(TOO_DEEP)
    return value


def _array_items(path: Path, opening: str, file: TextIO) -> Iterator[Any]:
    """Stream the items of one big JSON list, whose `opening` has been read from the file.

    No library does it here: a training image need not have ijson or datasets, and datasets would
    load the whole list, and refuse it if one row's fields had other types than the rest.
    """
    decoder = json.JSONDecoder(strict=False)
    pending = opening.lstrip().removeprefix("[")
    count = 0
    while True:
        pending = pending.lstrip(" \t\r\n,")
        if pending.startswith("]"):
            return
        try:
            item, end = decoder.raw_decode(pending)
        except RecursionError:
            raise UserError(f"{path}: item {count + 1}: {TOO_DEEP}. Remove it.") from None
        except ValueError:
            if len(pending) > _LONGEST_ROW:
                raise UserError(
                    f"{path}: item {count + 1} is not valid JSON, or is longer than "
                    f"{_LONGEST_ROW:,} characters. Correct it or split it."
                ) from None
            wanted = max(len(pending), _CHUNK_CHARACTERS)
            more = file.read(min(wanted, _LONGEST_ROW + 1 - len(pending)))
            if not more:
                raise UserError(
                    f"{path}: item {count + 1} is not valid JSON. Correct it."
                ) from None
            pending += more
        else:
            yield _unless_too_deep(item, pending[:end])
            pending = pending[end:]
            count += 1
