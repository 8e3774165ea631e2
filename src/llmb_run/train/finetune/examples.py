"""Tokenised examples in files, mapped into memory, so that memory does not grow with the data."""

import shutil
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json, read_json, write_json
from llmb_run.train.rows import BadRow, Row

SCHEMA_VERSION = 1
_REPORTED_ROWS = 20


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    # For each token, whether the model learns to predict it.
    supervised: list[bool]


def write_examples(
    folder: Path, rows: Iterable[Row], encode: Callable[[Row], Example], seq_len: int
) -> None:
    draft = folder.with_name(f".{folder.name}-{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    try:
        report = _write(draft, rows, encode, seq_len)
        write_json(draft / "report.json", {"schema_version": SCHEMA_VERSION, **report})
        draft.rename(folder)
    except OSError:
        if not folder.exists():  # else another node was quicker
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write(
    folder: Path, rows: Iterable[Row], encode: Callable[[Row], Example], seq_len: int
) -> Json:
    start = used = skipped = truncated = 0
    faults = list[str]()
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "supervised").open("wb") as supervised,
        (folder / "index").open("wb") as index,
    ):
        for row in rows:
            try:
                example = encode(row)
                # Nothing comes before the first token to predict it from.
                flags = [False, *example.supervised[1:seq_len]]
                if not any(flags):
                    cut = f" within seq_len={seq_len}" * any(example.supervised[seq_len:])
                    raise BadRow(f"it has no token to learn{cut}")
            except BadRow as fault:
                if (skipped := skipped + 1) <= _REPORTED_ROWS:
                    faults.append(f"{row.where}: {fault}")
                continue
            tokens.write(np.array(example.tokens[:seq_len], np.int32).tobytes())
            supervised.write(bytes(flags))
            index.write(np.array([start, len(flags), sum(flags)], np.int64).tobytes())
            start, used = start + len(flags), used + 1
            truncated += len(example.tokens) > seq_len
    if not used:
        why = f" Of its {skipped} rows, the first is {faults[0]}." if faults else " It is empty."
        raise UserError(f"The data set has no usable row.{why}")
    return {"examples": used, "skipped": skipped, "truncated": truncated, "faults": faults}


class Examples:
    def __init__(self, folder: Path) -> None:
        self.report = read_json(folder / "report.json", SCHEMA_VERSION)
        del self.report["schema_version"]
        self._tokens = np.memmap(folder / "tokens", np.int32, "r")
        self._supervised = np.memmap(folder / "supervised", np.bool_, "r")
        index = np.memmap(folder / "index", np.int64, "r").reshape(-1, 3)
        self._starts, self.lengths, self.supervised_counts = index.T

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, number: int) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        span = slice(self._starts[number], self._starts[number] + self.lengths[number])
        return self._tokens[span], self._supervised[span]
