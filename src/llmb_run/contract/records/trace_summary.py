"""The small file beside a trace that names its top operators, so that no reader needs the trace."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llmb_run.contract.files import write_json

TORCH_FOLDER = "torch_profile"
TRACE_SUFFIX = ".pt.trace.json"
SUMMARY_SUFFIX = ".summary.json"
SCHEMA_VERSION = 1


@dataclass(frozen=True)
class Operator:
    """An operator's own time over the traced steps, without that of the operators it calls."""

    name: str
    calls: int
    seconds: float
    # Of all operators' time.
    share: float


@dataclass(frozen=True)
class TraceSummary:
    """One rank's operators that took the longest, the longest first."""

    steps: int
    # Whose time it is: that of an operator's kernels, or of the operator itself.
    timed_on: Literal["gpu", "cpu"]
    top_operators: list[Operator]

    def write(self, path: Path) -> None:
        write_json(path, {"schema_version": SCHEMA_VERSION, **vars(self)})
