"""Finding a run's nccl-tests output, and turning its tables into measurements."""

import glob
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import Labels, Measurement
from llmb_run.contract.records.result import Result, StepTimes
from llmb_run.recipes.logs.figures import Invalid, plain_lines
from llmb_run.recipes.logs.nccl_tables import ITEM_BYTES, NcclRow, NcclTable, read_tables
from llmb_run.runs.run import Run

# Up to this size a collective's time is all latency, and its bandwidth has too few digits.
_LATENCY_BYTES = 64 * 1024
# Below this, one size's bandwidth varies from run to run by about as much as the gate allows.
_STEADY_BYTES = 32 * 1024 * 1024
# Job ids come round again. This allows for clocks and time zones that differ.
_DAY_S = 86_400
# What NVIDIA's launcher names each test's folder. Beside it, NAME_iterN.txt has rank 0's output.
_STEP = re.compile(r"(\d+)_(\d+)_LOG_(.+)_(env\d+_args\d+)_job\d+(?=$|_iter\d+\.txt$)")
_EXIT_CODE = re.compile(r'ret_code="(\d+)"')


@dataclass(frozen=True)
class _Test:
    """A table, where it was found, and what its file's name says of it."""

    table: NcclTable
    place: str
    collective: str | None = None
    variant: str | None = None


def sweep_folders(run: Run) -> list[Path]:
    """The folders that NVIDIA's nccl recipe has made for the job, one for each attempt."""
    pattern = f"*_{glob.escape(str(run.record.job_id))}/LOG_*/"
    found = {
        folder
        for workspace in (run.dir.parents[1], run.output_dir)
        for folder in workspace.glob(pattern)
        if folder.is_dir() and folder.stat().st_mtime > run.record.submitted_at - _DAY_S
    }
    return sorted(found, key=lambda folder: folder.name)  # which begins with the time


def read_nccl(run: Run) -> Result | None:
    """The result of all the run's tests, or None if it has none. Raises Invalid."""
    tests = _tests_of(run)
    if not tests:
        return None
    measurements: list[Measurement] = []
    seen: Counter[tuple[str, str | None]] = Counter()
    for test in tests:
        table = test.table
        if problem := table.problem or _without_bandwidth(table):
            raise Invalid(f"nccl-tests, {test.place}: {problem}")
        collective = test.collective or table.name or _collective_of(table)
        labels: Labels = {"variant": test.variant} if test.variant else {}
        # Kept apart, since the two may be of other nodes or settings, and a mean would hide one.
        seen[collective, test.variant] += 1
        if seen[collective, test.variant] > 1:
            labels["test"] = seen[collective, test.variant]
        if table.ranks not in (0, run.record.scale):
            labels["ranks"] = table.ranks
        measurements += _measurements(collective, table, labels)
    tables = [test.table for test in tests]
    unchecked = sum(not table.rows[-1].timings[0].is_checked for table in tables)
    wrong_values = f"not checked in {unchecked} of {len(tables)} test(s)" if unchecked else 0
    return Result(
        valid=True,
        world_size=run.record.scale,
        nodes=sorted({host for table in tables for host in table.hosts}),
        backend="nccl",
        device=tables[0].device,
        step_time_s=StepTimes(),
        evaluation={"wrong_values": wrong_values},
        versions={"nccl": tables[0].library} if tables[0].library else {},
        measurements=measurements,
    )


def _tests_of(run: Run) -> list[_Test]:
    """Those of the last attempt. Corrupted data in an earlier one is raised all the same."""
    if folders := sweep_folders(run):
        earlier = [test for folder in folders[:-1] for test in _tests_in_sweep(folder)]
        latest = list(_tests_in_sweep(folders[-1]))
    else:
        logs = dict.fromkeys([run.log_of(run.record.job_id), run.log])
        found = [
            _Test(table, f"{log.name} from line {table.line}")
            for log in logs
            for table in read_tables(plain_lines(log))
        ]
        earlier = [test for test in found if test.table.is_superseded]
        latest = [test for test in found if not test.table.is_superseded]
    for test in earlier:
        if test.table.corruption:
            raise Invalid(f"nccl-tests before a requeue, {test.place}: {test.table.corruption}")
    return latest


def _tests_in_sweep(folder: Path) -> Iterator[_Test]:
    """The launcher goes on after a test has failed, and its older versions then exit with 0."""
    names = [found for path in folder.iterdir() if (found := _STEP.match(path.name))]
    names.sort(key=lambda name: (int(name[1]), int(name[2]), len(name.string), name.string))
    for same_step in grouped(names, lambda name: name[0]):
        step = same_step[0]
        outputs = [name.string for name in same_step if name.string != step[0]]
        exit_codes = _EXIT_CODE.findall("\n".join(plain_lines(folder / step[0] / "result.txt")))
        for output in outputs or [step[0]]:
            tables = read_tables(plain_lines(folder / output)) if outputs else []
            for table in tables or [NcclTable(1, fault="the test printed no table")]:
                if table.problem is None and any(map(int, exit_codes)):
                    table.fault = f"the test exited with {exit_codes[-1]}"
                yield _Test(table, f"{folder.name}/{output}", step[3], step[4])


def _without_bandwidth(table: NcclTable) -> str | None:
    if table.ranks == 1:
        return "it ran on one GPU, and so measured no link. Was it built with MPI=1?"
    if not any(row.size for row in table.rows):
        return "all its messages are empty"
    for row in table.rows:
        if row.size > _LATENCY_BYTES and not all(timing.busbw for timing in row.timings):
            return f"the bus bandwidth at {row.size} bytes is 0"
    return None


def _measurements(collective: str, table: NcclTable, labels: Labels) -> Iterator[Measurement]:
    """A sweep for each data type, operation and root, which are labels if there are several."""
    rows = [row for row in table.rows if row.size]
    varied = [
        name for name in ("type", "redop", "root") if len({getattr(row, name) for row in rows}) > 1
    ]
    for sweep in grouped(rows, lambda row: (row.type, row.redop, row.root)):
        kind = {name: value for name in varied if (value := getattr(sweep[0], name)) is not None}
        yield from _of_sweep(collective, sweep, labels | kind)


def _of_sweep(collective: str, rows: Sequence[NcclRow], labels: Labels) -> Iterator[Measurement]:
    """Out of place, since in-place results of alltoall and sendrecv are not defined."""
    if small := [row.timings[0].microseconds for row in rows if row.size <= _LATENCY_BYTES]:
        yield Measurement(f"{collective}_latency", statistics.median(small), "us", "lower", labels)
    # A size comes several times under --run_cycles.
    by_size = grouped((row for row in rows if row.size > _LATENCY_BYTES), lambda row: row.size)
    busbw = {
        same[0].size: statistics.fmean(row.timings[0].busbw for row in same) for same in by_size
    }
    if middle := [value for size, value in busbw.items() if size < _STEADY_BYTES]:
        mean = statistics.geometric_mean(middle)
        yield Measurement(f"{collective}_midsize_busbw", mean, "GB/s", "higher", labels)
    largest = max(busbw, default=0)
    for size, value in busbw.items():
        is_judged = size >= _STEADY_BYTES or size == largest
        sized = {"bytes": size, **labels}
        yield Measurement(f"{collective}_busbw", value, "GB/s", "higher", sized, is_judged)


def _collective_of(table: NcclTable) -> str:
    """The collective of a table that does not name it, as far as its shape tells.

    The speed plays no part, so that a slow run's figures meet the same references.
    """
    row = max(table.rows, key=lambda row: row.size)
    out_of_place, in_place = row.timings
    counts_one_share = row.count * ITEM_BYTES[row.type] < row.size
    if row.root is not None:
        if row.redop:
            return "reduce"
        return "gather_or_scatter" if counts_one_share else "broadcast"
    if row.redop and counts_one_share:
        return "reduce_scatter"
    if "#wrong" not in table.columns:
        if counts_one_share:
            return "alltoall" if "redop" in table.columns else "all_gather"
        return "all_reduce" if row.redop else "sendrecv"
    both, out_of_place_only = (
        ("all_gather", "alltoall") if counts_one_share else ("all_reduce", "sendrecv")
    )
    if out_of_place.is_checked:
        return both if in_place.is_checked else out_of_place_only
    if counts_one_share or table.ranks <= 2:
        return f"{both}_or_{out_of_place_only}"
    # The bus bandwidth of all_reduce is 2 (n - 1) / n times the algorithm's.
    return both if out_of_place.busbw > out_of_place.algbw else out_of_place_only
