"""Stores tokenised examples in memory-mapped files, so that memory use stays constant."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llmb_run.contract.dataset.tally import RowCounts
from llmb_run.contract.errors import UserError
from llmb_run.contract.files import atomic_folder, read_json, write_json
from llmb_run.contract.records import upgrade
from llmb_run.train.rows import BadRow, Row

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class Example:
    """One tokenised training example."""

    tokens: list[int]
    # For each token, whether the model learns to predict it.
    supervised: list[bool]
    # Warnings about parts of the row that were changed or ignored.
    warnings: tuple[str, ...] = ()


def write_examples(
    folder: Path, rows: Iterable[Row], encode: Callable[[Row], Example], seq_len: int
) -> None:
    """Encode the rows into a new folder, which is created atomically."""
    start = truncated = 0
    tally = RowCounts()
    with (
        atomic_folder(folder) as draft,
        (draft / "tokens").open("wb") as tokens,
        (draft / "supervised").open("wb") as supervised,
        (draft / "index").open("wb") as index,
    ):
        for row in rows:
            try:
                example = encode(row)
                mask = _loss_mask(example, seq_len)
            except BadRow as fault:
                tally.skip(row, fault)
                continue
            tokens.write(np.array(example.tokens[:seq_len], np.int32).tobytes())
            supervised.write(bytes(mask))
            index.write(np.array([start, len(mask), sum(mask)], np.int64).tobytes())
            start += len(mask)
            tally.use(row, example.warnings)
            if len(example.tokens) > seq_len:
                truncated += 1
        if not tally.used:
            raise UserError(f"The data set has no usable row. {tally.why_none_is_usable()}")
        report = {
            "schema_version": SCHEMA_VERSION,
            "examples": tally.used,
            "skipped": tally.skipped,
            "truncated": truncated,
            "faults": tally.faults,
            "warnings": tally.warnings,
        }
        write_json(draft / "report.json", report)


def _loss_mask(example: Example, seq_len: int) -> list[bool]:
    """Return which of the first `seq_len` tokens are supervised. Raise BadRow if none is."""
    # The first token cannot be predicted, since nothing precedes it.
    mask = [False, *example.supervised[1:seq_len]]
    if any(mask):
        return mask
    if any(example.supervised[seq_len:]):
        raise BadRow(f"it has no token to train on within seq_len={seq_len}")
    raise BadRow("it has no token to train on")


class Examples:
    """The examples that `write_examples` stored, and its report on the rows."""

    def __init__(self, folder: Path) -> None:
        self.report = read_json(folder / "report.json", SCHEMA_VERSION)
        upgrade.record(str(folder / "report.json"), self.report)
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
