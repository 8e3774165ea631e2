"""Reading the rows of a data set one at a time, each with its place for messages."""

import gzip
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from llmb_run.contract.errors import UserError
from llmb_run.contract.text import open_text
from llmb_run.train.hub import explained

_SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet", ".gz")


class BadRow(Exception):
    """Why one row cannot be used."""


@dataclass(frozen=True)
class Row:
    where: str
    # A BadRow where the row could not even be read.
    value: Any

    def fields(self) -> dict[str, Any]:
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
    """Only the training files, if some are named so."""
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
    from datasets import load_dataset

    with explained("data set", name):
        splits = load_dataset(name, None if config == "default" else config)
    return _training_split(name, splits)


def _training_split(source: str, dataset: Any) -> Any:
    if not isinstance(dataset, dict):
        return dataset
    if "train" not in dataset and len(dataset) > 1:
        raise UserError(f"{source} has no split named train, only {', '.join(dataset)}.")
    return dataset["train"] if "train" in dataset else next(iter(dataset.values()))


def _numbered(source: str, values: Any) -> Iterator[Row]:
    return (Row(f"{source}, row {number}", value) for number, value in enumerate(values, 1))


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import parquet

    with explained("data set", str(path)):
        for batch in parquet.ParquetFile(path).iter_batches(256):
            yield from batch.to_pylist()


def _json_rows(path: Path) -> Iterator[Row]:
    with _open(path) as file:
        opening = file.read(4096).lstrip()
        file.seek(0)
        if opening.startswith("[") and path.suffix.lower() != ".jsonl":
            yield from _numbered(str(path), _array_items(path, file))
            return
        for number, line in enumerate(file, 1):
            # Joined files have a BOM wherever one of them began.
            if line := line.lstrip("\ufeff").strip():
                yield Row(f"{path}:{number}", _parsed(line))


def _open(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig", errors="surrogateescape")
    return open_text(path, errors="surrogateescape")


def _parsed(line: str) -> Any:
    try:
        line.encode()
        return json.loads(line, strict=False)
    except UnicodeError:
        return BadRow("it is not UTF-8")
    except (ValueError, RecursionError) as error:
        return BadRow(f"it is not valid JSON ({getattr(error, 'msg', 'nested too deep')})")


def _array_items(path: Path, file: TextIO) -> Iterator[Any]:
    """The items of one big JSON list, without reading it all."""
    decoder, text, count = json.JSONDecoder(strict=False), file.read(1 << 16).lstrip()[1:], 0
    while not (text := text.lstrip(" \t\r\n,")).startswith("]"):
        try:
            item, end = decoder.raw_decode(text)
        except ValueError:
            if not (more := file.read(max(len(text), 1 << 16))):
                raise UserError(
                    f"{path}: item {count + 1} is not valid JSON. Correct it."
                ) from None
            text += more
        else:
            text, count = text[end:], count + 1
            yield item
