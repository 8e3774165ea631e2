"""The traces of a profiled run, and their top operators."""

import re
from dataclasses import dataclass
from pathlib import Path

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import MB
from llmb_run.contract.records.trace_summary import (
    SCHEMA_VERSION,
    SUMMARY_SUFFIX,
    TORCH_FOLDER,
    TRACE_SUFFIX,
    TraceSummary,
)
from llmb_run.runs import records
from llmb_run.runs.run import Run

# Our folder, and those that outside recipes use.
_FOLDERS = (TORCH_FOLDER, "nsys_profile", "pytorch_profile")
_NSIGHT_SUFFIX = ".nsys-rep"
_TRACE_ENDINGS = (TRACE_SUFFIX, f"{TRACE_SUFFIX}.gz", "_trace.json", _NSIGHT_SUFFIX)


@dataclass(frozen=True)
class Trace:
    """One trace. Its fields are those of `jobs show --json`."""

    path: Path
    # False once the trace has been deleted, and only its summary is left.
    exists: bool
    summary: TraceSummary | None = None
    # Why there is no summary, and what to do instead.
    note: str | None = None


def traces_of(run: Run) -> list[Trace]:
    """Return a run's traces in order of rank. The trace files themselves are not opened."""
    paths = set()
    for name in _FOLDERS:
        for path in (run.output_dir / name).rglob("*"):
            if path.name.endswith(SUMMARY_SUFFIX):
                paths.add(path.with_name(path.name.removesuffix(SUMMARY_SUFFIX) + TRACE_SUFFIX))
            elif path.name.endswith(_TRACE_ENDINGS):
                paths.add(path)
    return [_trace(path) for path in sorted(paths, key=_by_numbers)]


def _trace(path: Path) -> Trace:
    exists = path.exists()
    if path.suffix == _NSIGHT_SUFFIX:
        return Trace(path, exists, note="`nsys stats -r cuda_gpu_kern_sum FILE` lists its kernels.")
    summary_path = path.with_name(path.name.removesuffix(TRACE_SUFFIX) + SUMMARY_SUFFIX)
    try:
        stored = records.read_fields(summary_path, SCHEMA_VERSION, max_bytes=MB)
        summary = records.validate(stored, TraceSummary, summary_path, strict=True)
    except FileNotFoundError:
        note = "The job wrote no summary of its operators. Open the trace in Perfetto."
        return Trace(path, exists, note=note)
    except UserError as error:
        return Trace(path, exists, note=str(error))
    return Trace(path, exists, summary)


def _by_numbers(path: Path) -> tuple[list[int], Path]:
    """Return a sort key that puts rank2 before rank10."""
    return [int(digits) for digits in re.findall(r"[0-9]+", path.name)], path
