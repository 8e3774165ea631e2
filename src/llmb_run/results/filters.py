"""Choosing runs for `jobs`, `report` and `compare`."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from llmb_run.results.model import Identity
from llmb_run.runs.run import Run


@dataclass(frozen=True)
class Filter:
    """Which runs to look at. Each field lists alternatives, and None admits all."""

    # Each as KEY or KEY_SIZE.
    workloads: Sequence[str] | None = None
    model_sizes: Sequence[str] | None = None
    dtypes: Sequence[str] | None = None
    scales: Sequence[str | int] | None = None
    states: Sequence[str] | None = None
    tags: Sequence[str] | None = None
    batches: Sequence[str] | None = None
    since: datetime | None = None

    def admits(self, identity: Identity) -> bool:
        """Whether a run or a baseline's configuration of this identity is wanted."""
        workload, model_size, dtype, scale = identity
        return (
            (_among(workload, self.workloads) or _among(f"{workload}_{model_size}", self.workloads))
            and _among(model_size, self.model_sizes)
            and _among(dtype, self.dtypes)
            and _among(str(scale), self.scales)
        )

    def apply(self, runs: Sequence[Run]) -> list[Run]:
        """The runs that are wanted."""
        since = self.since.timestamp() if self.since else 0
        return [
            run
            for run in runs
            if self.admits(run.identity)
            and _among(run.status.state, self.states)
            and _among(run.record.tag, self.tags)
            and _among(run.record.batch, self.batches)
            and run.record.submitted_at >= since
        ]


def _among(value: str | None, alternatives: Sequence[str | int] | None) -> bool:
    if alternatives is None:
        return True
    return value is not None and value.lower() in (str(item).lower() for item in alternatives)
