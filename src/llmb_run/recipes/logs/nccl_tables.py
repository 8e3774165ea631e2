"""Parsing the tables that nccl-tests prints, in each of its layouts since 2019.

Until August 2022 each test had its own leading columns, and an `error` column with the largest
rounding error. Since then all have `redop`, `root` and a count, `#wrong`. Since July 2025 a test
prints its name.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from llmb_run.recipes.logs.figures import NUMBER, is_possible, plain_lines

ITEM_BYTES = {
    **dict.fromkeys(("char", "int8", "uint8", "f8e4m3", "f8e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16"), 2),
    **dict.fromkeys(("int", "int32", "uint32", "float"), 4),
    **dict.fromkeys(("int64", "uint64", "double"), 8),
}

# What `srun --label` and `mpirun --tag-output` put before each line.
_RANK_PREFIX = re.compile(r" *(\d{1,9}): |\[\w+,(\d{1,9})\] ?<std(?:out|err)>:")
_NAME = re.compile(r"# Collective test starting: (?:\S*/)?(\w+?)(?:_perf\S*)?\s*$")
_LIBRARY = re.compile(r"nccl-library=(\d+)")
_RANK = re.compile(r"#\s+Rank\s+(\d{1,9}) .*?Pid\s+\d+ on\s+(\S+) device\s+\d+ \[[^\]]*\] (.*)")
_COLUMNS = re.compile(r"#\s+(size\s+count\s+type\s.*busbw.*busbw.*)")
# A row is printed in three pieces, and NCCL's own lines can come after any of them.
_ROW = re.compile(
    rf"(?<!\S)(\d{{1,18}})\s+(\d{{1,18}})\s+({'|'.join(sorted(ITEM_BYTES, reverse=True))})"
    r"(?:\s+(sum|prod|max|min|avg|mulsum|none))?"
)
_ROOT = re.compile(r"\s+(-1|\d{1,9})")
_TIMING = re.compile(rf"\s+({NUMBER})\s+({NUMBER})\s+({NUMBER})\s+(N/A|{NUMBER})(\S?)")
_END_OF_ROW = re.compile(r"\d\.\d\d +\d+\.\d\d +(?:N/A|\d\S*) *$")
_OUT_OF_BOUNDS = re.compile(r"Out of bounds values\s*:\s*(\d+) (OK|FAILED)")
_AVERAGE = re.compile(rf"Avg bus bandwidth\s*:\s*({NUMBER}) *(FAILED)?")
_FAILURE = re.compile(r"Test (?:NCCL|CUDA) failure.*")
_REQUEUE = re.compile(r"\* JOB \d+ ON .* DUE TO (?:JOB REQUEUE|PREEMPTION|NODE FAILURE)")
_MAY_BEGIN_A_TABLE = ("#", "Out of bounds", " failure")


@dataclass(frozen=True)
class Timing:
    """One half of a row: out of place, or in place."""

    microseconds: float
    algbw: float
    busbw: float
    is_checked: bool


@dataclass
class NcclRow:
    """One message size."""

    size: int
    count: int
    type: str
    redop: str | None
    # None for a collective that has no root.
    root: int | None
    timings: list[Timing] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return len(self.timings) == 2


@dataclass
class NcclTable:
    """The output of one run of a test."""

    # Where it was found, for messages.
    place: str
    name: str | None = None
    # The variant of the settings, from the file name in a sweep of NVIDIA's recipe.
    variant: str | None = None
    library: str | None = None
    ranks: int = 0
    hosts: set[str] = field(default_factory=set)
    device: str | None = None
    columns: list[str] = field(default_factory=list)
    rows: list[NcclRow] = field(default_factory=list)
    has_settings: bool = False
    has_footer: bool = False
    # The first sign of data corruption, and the first of any other problem.
    corruption: str | None = None
    fault: str | None = None
    # Whether the job was requeued and restarted after this table.
    is_superseded: bool = False

    @property
    def problem(self) -> str | None:
        """Why the table is unusable, or None if it is usable."""
        if self.corruption or self.fault:
            return self.corruption or self.fault
        if not self.rows:
            return "it has no rows in a known layout" if self.has_footer else "it has no rows"
        if broken := next((row for row in self.rows if not row.is_complete), None):
            return f"the row for {broken.size} bytes is cut short"
        if not self.has_footer:
            return f"the output is cut short after {self.rows[-1].size} bytes"
        return None


def read_tables(log: Path) -> list[NcclTable]:
    """Return every table in a log. Tables that several ranks print at once are in rank order."""
    by_rank: dict[int, _Stream] = {}
    for number, line in enumerate(plain_lines(log), 1):
        if not by_rank and not any(word in line for word in _MAY_BEGIN_A_TABLE):
            continue
        if "DUE TO" in line and _REQUEUE.search(line):
            for stream in by_rank.values():
                stream.is_requeued = True
        prefix = _RANK_PREFIX.match(line)
        rank = int(prefix[1] or prefix[2]) if prefix else -1
        stream = by_rank.get(rank) or _Stream(log.name)
        stream.read(number, line[prefix.end() :] if prefix else line)
        if stream.tables:
            by_rank[rank] = stream
            if stream.has_restarted:
                _supersede(by_rank.values(), stream.tables[-1])
    return [table for rank in sorted(by_rank) for table in by_rank[rank].tables]


def _supersede(streams: Iterable["_Stream"], newest: NcclTable) -> None:
    for stream in streams:
        stream.is_requeued = stream.has_restarted = False
        for table in stream.tables:
            table.is_superseded = table is not newest


class _Stream:
    """The tables in one rank's lines."""

    def __init__(self, log_name: str) -> None:
        self._log_name = log_name
        self.tables: list[NcclTable] = []
        self.is_requeued = False
        self.has_restarted = False

    def read(self, number: int, line: str) -> None:
        if "#" in line and self._read_heading(number, line):
            return
        if "Out of bounds" in line and (footer := _OUT_OF_BOUNDS.search(line)):
            if footer[1] != "0" or footer[2] == "FAILED":
                table = self._open_table(number)
                table.corruption = table.corruption or f"wrong values ({footer[0]})"
            # With no table above it, an OK footer is just a script's summary of another test.
            if self.tables:
                self.tables[-1].has_footer = True
        elif " failure" in line and (failure := _FAILURE.search(line)):
            table = self._open_table(number)
            table.fault = table.fault or failure[0][:200]
        elif self.tables and (average := _AVERAGE.search(line)):
            if average[2] or not math.isfinite(float(average[1])):
                self.tables[-1].fault = self.tables[-1].fault or " ".join(average[0].split())
        elif self.tables and self.tables[-1].columns and not self.tables[-1].has_footer:
            _read_row(self.tables[-1], line)

    def _read_heading(self, number: int, line: str) -> bool:
        """Read a line of a table's heading. Return False if it is some other line."""
        last = self.tables[-1] if self.tables else None
        has_begun = last is None or bool(last.columns or last.has_footer or last.fault)
        if "# nccl-tests version" in line:
            library = _LIBRARY.search(line)
            self._new_table(number).library = library[1] if library else None
        elif name := _NAME.search(line):
            if last is None or has_begun or last.name or last.has_settings:
                last = self._new_table(number)
            last.name = name[1]
        elif "# nThread" in line:
            if last is None or has_begun or last.has_settings:
                last = self._new_table(number)
            last.has_settings = True
        elif columns := _COLUMNS.search(line):
            if last is None or has_begun:
                last = self._new_table(number)
            last.columns = columns[1].split()
        elif last and (rank := _RANK.search(line)):
            last.ranks = max(last.ranks, int(rank[1]) + 1)
            last.hosts.add(rank[2])
            last.device = last.device or rank[3].strip()
        else:
            return False
        return True

    def _new_table(self, number: int) -> NcclTable:
        self.has_restarted = self.is_requeued
        self.tables.append(NcclTable(f"{self._log_name} from line {number}"))
        return self.tables[-1]

    def _open_table(self, number: int) -> NcclTable:
        """Return the unfinished table, or a placeholder for a table whose start is missing."""
        if not self.tables or self.tables[-1].has_footer:
            self.tables.append(NcclTable(f"{self._log_name} from line {number}"))
        return self.tables[-1]


def _read_row(table: NcclTable, line: str) -> None:
    """Read a row, or the rest of one that was split by other output."""
    position = 0
    if start := _ROW.search(line):
        position = start.end()
        root = None
        if "root" in table.columns and (found := _ROOT.match(line, position)):
            position = found.end()
            root = int(found[1]) if found[1] != "-1" else None
        redop = start[4] if start[4] != "none" else None
        table.rows.append(NcclRow(int(start[1]), int(start[2]), start[3], redop, root))
    if not table.rows or table.rows[-1].is_complete:
        if _END_OF_ROW.search(line):
            table.fault = table.fault or f"a row cannot be read ({' '.join(line.split())[:100]})"
        return
    row = table.rows[-1]
    # With --per_iter_timing, these extra columns follow each half.
    extra = sum(name.startswith("i_") for name in table.columns) // 2
    while not row.is_complete and (half := _TIMING.match(line, position)):
        _add_timing(table, row, half)
        position = half.end()
        if skipped := re.compile(rf"(?:\s+\S+){{{extra}}}").match(line, position):
            position = skipped.end()


def _add_timing(table: NcclTable, row: NcclRow, half: re.Match[str]) -> None:
    timing = Timing(float(half[1]), float(half[2]), float(half[3]), is_checked=half[4] != "N/A")
    row.timings.append(timing)
    bandwidths = (timing.algbw, timing.busbw)
    # A small message's bandwidth rounds to 0.00, and an empty one may take no time.
    may_be_zero = bandwidths if row.size else (*bandwidths, timing.microseconds)
    if not all(value == 0 or is_possible(value) for value in may_be_zero) or (
        row.size and not is_possible(timing.microseconds)
    ):
        figures = f"{half[1]} us, {half[2]} and {half[3]} GB/s"
        table.fault = table.fault or f"impossible figures at {row.size} bytes ({figures})"
    # Text stuck to the count may start with a digit, so ignore it. The footer reports errors too.
    if not timing.is_checked or half[5] or table.corruption:
        return
    errors = float(half[4])
    if "#wrong" in table.columns and errors != 0:
        table.corruption = f"{half[4]} wrong values at {row.size} bytes"
    elif not math.isfinite(errors):
        table.corruption = f"wrong values at {row.size} bytes (an error of {half[4]})"
