"""Finding a run's nccl-tests output, and turning its tables into measurements."""

import glob
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import Labels, Measurement
from llmb_run.contract.records.result import Result, StepTimes
from llmb_run.recipes.logs.figures import Invalid, plain_lines
from llmb_run.recipes.logs.nccl_tables import ITEM_BYTES, NcclRow, NcclTable, read_tables
from llmb_run.runs.run import Run

# Up to this size latency dominates, and the bandwidth is printed with too few digits.
_LATENCY_BYTES = 64 * 1024
# Below this, one size's bandwidth varies from run to run by about as much as the gate allows.
_STEADY_BYTES = 32 * 1024 * 1024
# Job ids are reused, so a folder must also be recent. A day allows for clock and time zone errors.
_DAY_S = 86_400
# The name of each test's folder from NVIDIA's launcher. Next to it, NAME_iterN.txt is rank 0's log.
_STEP = re.compile(r"(\d+)_(\d+)_LOG_(.+)_(env\d+_args\d+)_job\d+(?=$|_iter\d+\.txt$)")
_EXIT_CODE = re.compile(r'ret_code="(\d+)"')


def sweep_folders(run: Run) -> list[Path]:
    """Return the folders that NVIDIA's nccl recipe made for the job, one for each attempt."""
    pattern = f"*_{glob.escape(str(run.record.job_id))}/LOG_*/"
    found = {
        folder
        for workspace in (run.dir.parents[1], run.output_dir)
        for folder in workspace.glob(pattern)
        if folder.is_dir() and folder.stat().st_mtime > run.record.submitted_at - _DAY_S
    }
    return sorted(found, key=lambda folder: folder.name)  # the name starts with the time


def read_nccl(run: Run) -> Result | None:
    """Return the result of all the run's tests, or None if it has none. May raise Invalid."""
    tables = _tables_of(run)
    if not tables:
        return None
    measurements: list[Measurement] = []
    seen: Counter[tuple[str, str | None]] = Counter()
    for table in tables:
        if problem := table.problem or _without_bandwidth(table):
            raise Invalid(f"nccl-tests, {table.place}: {problem}")
        collective = table.name or _collective_of(table)
        labels: Labels = {"variant": table.variant} if table.variant else {}
        # Repeats stay separate: they may use other nodes or settings, and a mean could hide one.
        seen[collective, table.variant] += 1
        if seen[collective, table.variant] > 1:
            labels["test"] = seen[collective, table.variant]
        if table.ranks not in (0, run.record.scale):
            labels["ranks"] = table.ranks
        measurements += _measurements(collective, table, labels)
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


def _tables_of(run: Run) -> list[NcclTable]:
    """Return the last attempt's tables. Raise Invalid if an earlier attempt corrupted data."""
    if folders := sweep_folders(run):
        earlier = [table for folder in folders[:-1] for table in _tables_in_sweep(folder)]
        latest = list(_tables_in_sweep(folders[-1]))
    else:
        logs = dict.fromkeys([run.log_of(run.record.job_id), run.log])
        found = [table for log in logs for table in read_tables(log)]
        earlier = [table for table in found if table.is_superseded]
        latest = [table for table in found if not table.is_superseded]
    for table in earlier:
        if table.corruption:
            raise Invalid(f"nccl-tests before a requeue, {table.place}: {table.corruption}")
    return latest


def _tables_in_sweep(folder: Path) -> Iterator[NcclTable]:
    """Yield each test's tables. The launcher continues after a failed test, and may exit with 0."""
    names = [found for path in folder.iterdir() if (found := _STEP.match(path.name))]
    names.sort(key=lambda name: (int(name[1]), int(name[2]), len(name.string), name.string))
    for same_step in grouped(names, lambda name: name[0]):
        step = same_step[0]
        outputs = [name.string for name in same_step if name.string != step[0]]
        exit_codes = _EXIT_CODE.findall("\n".join(plain_lines(folder / step[0] / "result.txt")))
        for output in outputs or [step[0]]:
            tables = read_tables(folder / output) if outputs else []
            for table in tables or [NcclTable(output, fault="the test printed no table")]:
                if table.problem is None and any(map(int, exit_codes)):
                    table.fault = f"the test exited with {exit_codes[-1]}"
                yield replace(table, place=f"{folder.name}/{output}", name=step[3], variant=step[4])


def _without_bandwidth(table: NcclTable) -> str | None:
    if table.ranks == 1:
        return "it ran on one GPU, so it measured no link. Was it built with MPI=1?"
    if not any(row.size for row in table.rows):
        return "all its messages are empty"
    for row in table.rows:
        if row.size > _LATENCY_BYTES and not all(timing.busbw for timing in row.timings):
            return f"the bus bandwidth at {row.size} bytes is 0"
    return None


def _measurements(collective: str, table: NcclTable, labels: Labels) -> Iterator[Measurement]:
    """Yield a sweep for each data type, operation and root. Those that vary become labels."""
    rows = [row for row in table.rows if row.size]
    varied = [
        name for name in ("type", "redop", "root") if len({getattr(row, name) for row in rows}) > 1
    ]
    for sweep in grouped(rows, lambda row: (row.type, row.redop, row.root)):
        kind = {name: value for name in varied if (value := getattr(sweep[0], name)) is not None}
        yield from _of_sweep(collective, sweep, labels | kind)


def _of_sweep(collective: str, rows: Sequence[NcclRow], labels: Labels) -> Iterator[Measurement]:
    """Yield the out-of-place figures. In-place ones are undefined for alltoall and sendrecv."""
    if small := [row.timings[0].microseconds for row in rows if row.size <= _LATENCY_BYTES]:
        yield Measurement(f"{collective}_latency", statistics.median(small), "us", "lower", labels)
    # With --run_cycles, each size appears several times.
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
    """Infer the collective of an unnamed table from its columns and counts.

    Speed is not used, so that a slow run is still compared with the same references.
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
