"""Choosing runs for `jobs`, `report` and `compare`."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from llmb_run.config.models import as_list
from llmb_run.contract.errors import UserError
from llmb_run.runs.run import Run


@dataclass(frozen=True)
class Filter:
    """Each field holds a flag's text: alternatives with commas between them."""

    workload: str | None = None
    model_size: str | None = None
    dtype: str | None = None
    scale: str | None = None
    state: str | None = None
    since: str | None = None

    def admits(self, workload: str, model_size: str, dtype: str, scale: int) -> bool:
        return (
            (_among(workload, self.workload) or _among(f"{workload}_{model_size}", self.workload))
            and _among(model_size, self.model_size)
            and _among(dtype, self.dtype)
            and _among(str(scale), self.scale)
        )

    def applied(self, runs: Sequence[Run]) -> list[Run]:
        since = self._since()
        return [
            run
            for run in runs
            if self.admits(
                run.record.workload, run.record.model_size, run.record.dtype, run.record.scale
            )
            and _among(run.status.state, self.state)
            and run.record.submitted_at >= since
        ]

    def _since(self) -> float:
        try:
            return datetime.fromisoformat(self.since).timestamp() if self.since else 0
        except ValueError:
            raise UserError(
                f"--since takes a time such as 2026-03-01 or 2026-03-01T14:00, not '{self.since}'."
            ) from None


def _among(value: str, alternatives: str | None) -> bool:
    return alternatives is None or value.lower() in as_list(alternatives.lower())
