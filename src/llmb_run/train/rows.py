"""Reading the rows of a data set one at a time, from text files, Parquet or the hub."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmb_run.contract.dataset.files import (
    check_format,
    choose_files,
    is_parquet,
    text_rows,
)
from llmb_run.contract.dataset.rows import BadRow, Row, numbered, text_field
from llmb_run.contract.errors import UserError
from llmb_run.train.hub import explained

__all__ = [
    "BadRow",
    "Row",
    "chosen_files",
    "file_rows",
    "open_hub_dataset",
    "read_rows",
    "text_field",
]


def read_rows(source: str, config: str = "default") -> Iterator[Row]:
    """Yield the training rows of a hub data set, `save_to_disk` folder, data file or folder."""
    path = Path(source)
    if not path.exists():
        yield from numbered(source, open_hub_dataset(source, config))
    else:
        for file in chosen_files(path):
            yield from file_rows(file)


def chosen_files(path: Path, own_suffix: str | None = None) -> list[Path]:
    """Return the file itself, or a folder's training files, and log which were left out."""
    if not path.is_dir():
        return [path]
    choice = choose_files(path, own_suffix)
    print(choice.describe(limit=None), file=sys.stderr, flush=True)
    return choice.paths


def file_rows(path: Path) -> Iterator[Row]:
    """Return the rows of one of the `chosen_files`, which may be a saved split's folder."""
    if path.is_dir():
        from datasets import load_from_disk

        with explained("data set", str(path)):
            saved = load_from_disk(str(path))
        return numbered(str(path), saved)
    check_format(path)
    return numbered(str(path), _parquet_rows(path)) if is_parquet(path) else text_rows(path)


def open_hub_dataset(name: str, config: str) -> Any:
    """Return the training split of a hub data set, downloading it if necessary."""
    from datasets import load_dataset

    with explained("data set", name):
        splits = load_dataset(name, None if config == "default" else config)
    if "train" in splits:
        return splits["train"]
    if len(splits) > 1:
        raise UserError(f"{name} has no split named train, only {', '.join(splits)}.")
    [(split, rows)] = splits.items()
    print(f"Data of {name}: its only split, {split}.", file=sys.stderr, flush=True)
    return rows


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import parquet

    with explained("data set", str(path)):
        for batch in parquet.ParquetFile(path).iter_batches(256):
            yield from batch.to_pylist()
