"""Choosing runs for `jobs`, `report`, `compare` and `history`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from llmb_run.config.durations import AmbiguousDuration, parse_duration
from llmb_run.contract.errors import UserError
from llmb_run.contract.text import as_list
from llmb_run.report.model import Identity
from llmb_run.runs.run import Run
from llmb_run.runs.tags import is_workflow_tag

Moment = datetime | timedelta | str
_Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Filter:
    """Which runs to look at. Each field lists alternatives, and None matches anything."""

    # Each as KEY or KEY_SIZE.
    workloads: Sequence[str] | None = None
    model_sizes: Sequence[str] | None = None
    dtypes: Sequence[str] | None = None
    scales: Sequence[str | int] | None = None
    states: Sequence[str] | None = None
    tags: Sequence[str] | None = None
    batches: Sequence[str] | None = None
    # Times of submission, in seconds since the epoch.
    since: float = -math.inf
    until: float = math.inf
    # The stages of `accept` and the trials of `tune` are not benchmarks. Unless this is set, they
    # match only by their tag or batch.
    admits_acceptance: bool = False

    @classmethod
    def parse(
        cls,
        workload: _Names = None,
        model_size: _Names = None,
        dtype: _Names = None,
        scale: _Names = None,
        tag: _Names = None,
        batch: _Names = None,
        since: Moment | None = None,
        until: Moment | None = None,
        state: _Names = None,
    ) -> "Filter":
        """Parse the flags. Commas separate alternatives, and a duration counts back from now."""
        earliest = -math.inf if since is None else _timestamp(since, "--since")
        if isinstance(until, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", until):
            until += "T23:59:59.999999"  # the whole of that day
        latest = math.inf if until is None else _timestamp(until, "--until")
        if earliest > latest:
            raise UserError("--since is later than --until, so no run can match. Swap them.")
        return cls(
            workloads=as_list(workload),
            model_sizes=as_list(model_size),
            dtypes=as_list(dtype),
            scales=as_list(scale),
            states=as_list(state),
            tags=as_list(tag),
            batches=as_list(batch),
            since=earliest,
            until=latest,
        )

    def with_acceptance(self) -> "Filter":
        return replace(self, admits_acceptance=True)

    def by_identity(self) -> "Filter":
        """Return this filter with only its workloads, sizes, dtypes and scales."""
        return Filter(self.workloads, self.model_sizes, self.dtypes, self.scales)

    def admits(self, identity: Identity) -> bool:
        """Whether a run or a baseline's configuration of this identity matches."""
        workload, model_size, dtype, scale = identity
        return (
            (_among(workload, self.workloads) or _among(f"{workload}_{model_size}", self.workloads))
            and _among(model_size, self.model_sizes)
            and _among(dtype, self.dtypes)
            and _among(str(scale), self.scales)
        )

    def may_admit_workload(self, key: str) -> bool:
        """Whether some size of this workload may match."""
        if self.workloads is None:
            return True
        return any(f"{name}_".lower().startswith(f"{key}_".lower()) for name in self.workloads)

    def admits_batch(self, batch_id: str | None, tag: str | None) -> bool:
        if self.tags is None and self.batches is None:
            return self.admits_acceptance or not is_workflow_tag(tag)
        return _among(tag, self.tags) and _among(batch_id, self.batches)

    def admits_time(self, submitted_at: float) -> bool:
        return self.since <= submitted_at <= self.until

    def admits_state(self, state: str) -> bool:
        return _among(state, self.states)

    def admits_record(self, run: Run) -> bool:
        """Whether a run matches, ignoring its state."""
        record = run.record
        return (
            self.admits(run.identity)
            and self.admits_batch(record.batch, record.tag)
            and self.admits_time(record.submitted_at)
        )

    def apply(self, runs: Sequence[Run]) -> list[Run]:
        """Return the runs that match."""
        return [
            run for run in runs if self.admits_record(run) and self.admits_state(run.status.state)
        ]


def _timestamp(moment: Moment, flag: str) -> float:
    try:
        if isinstance(moment, str):
            moment = _parse_moment(moment.strip())
        if isinstance(moment, timedelta):
            return datetime.now().timestamp() - moment.total_seconds()
        return moment.timestamp()
    except AmbiguousDuration as error:
        raise UserError(f"{flag} {error}.") from None
    except (ValueError, OverflowError):
        raise UserError(
            f"{flag} takes a time such as 2026-03-01 or 2026-03-01T14:00, or a duration such as "
            f"90m, 24h or 7d, not '{moment}'."
        ) from None


def _parse_moment(text: str) -> datetime | timedelta:
    try:
        # Python 3.10 does not read a Z.
        return datetime.fromisoformat(re.sub("Z$", "+00:00", text))
    except ValueError:
        return timedelta(seconds=parse_duration(text))


def _among(value: str | None, alternatives: Sequence[str | int] | None) -> bool:
    if alternatives is None:
        return True
    return value is not None and value.lower() in (str(item).lower() for item in alternatives)
