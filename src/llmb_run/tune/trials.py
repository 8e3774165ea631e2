"""The trials of a tuning so far: which succeeded, which failed and why, and which are missing."""

import contextlib
import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from llmb_run.contract.kinds.main_metric import main_figure
from llmb_run.contract.records.measurement import Measurement
from llmb_run.contract.records.result import Result
from llmb_run.jobs.diagnosis import causes
from llmb_run.jobs.diagnosis.diagnose import Cause, diagnose
from llmb_run.jobs.run_batch import BatchRunner
from llmb_run.jobs.tally import Tally
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import CANCELLED, NOT_SUBMITTED, Run
from llmb_run.runs.snapshot import snapshots_named_in
from llmb_run.schedulers.base import scheduler_class
from llmb_run.tune.pairs import TrialSample
from llmb_run.tune.ranking import FIRST_RUNS, Ranking, in_turns
from llmb_run.tune.record import TuningRequest, stop_of
from llmb_run.tune.watching import time_limit_s

# A candidate that runs out of memory or time gets a second try: another job may have left memory
# in use, or a cold cache may have slowed the start.
_TRIES_AT_A_LIMIT = 2
_MAX_FAILURES_IN_A_ROW = 3
# These failures are the cluster's fault, not the candidate's.
_CLUSTER_FAULTS = (causes.NODE, causes.PREEMPTED, causes.REQUEUES)
_NODE_VERSIONS = ("driver", "kernel")
# The scheduler gives these variables new values for each job.
_PER_JOB_VARIABLES = re.compile(r"MASTER_ADDR|\w+_VISIBLE_DEVICES")
_IDENTITY_PREFIX = "candidate-"


@dataclass(frozen=True)
class Trials:
    """One candidate's runs, oldest first."""

    # Includes cancelled runs, which count as neither good nor failed.
    runs: list[Run]
    good: list[Run]
    failed: list[Run]
    # The failures since the last good run.
    failed_in_a_row: list[Run]
    # Why the candidate gets no more trials, if it has been dropped.
    given_up: str | None

    @property
    def results(self) -> list[Result]:
        return [run.result for run in self.good if run.result]

    @property
    def values(self) -> list[float]:
        """The main metric of each good run."""
        return [figure.value for figure in map(_figure_of, self.good) if figure]

    @cached_property
    def samples(self) -> list[TrialSample]:
        return [_sample_of(run) for run in self.good]


@dataclass(frozen=True)
class TuningState:
    """A snapshot of all the trials of a tuning, by candidate number. Numbers start at 1."""

    batch: Batch
    trials: dict[int, Trials]

    @property
    def runs(self) -> list[Run]:
        return _oldest_first(run for trials in self.trials.values() for run in trials.runs)

    @property
    def last_good(self) -> Run | None:
        """The latest trial that gave a result."""
        good = _oldest_first(run for trials in self.trials.values() for run in trials.good)
        return good[-1] if good else None

    @cached_property
    def ranking(self) -> Ranking:
        """The ranking of the candidates that have a result and have not been dropped."""
        return Ranking({n: trials.samples for n, trials in self._remaining.items() if trials.good})

    def wanted(self, number: int) -> int:
        """Return how many results a candidate should have by the end of the current round."""
        planned = self.batch.jobs.get(identity_of(number))
        return planned["count"] if planned else FIRST_RUNS

    def missing(self) -> list[list[int]]:
        """Return the candidates that still need a trial in this round, grouped into turns."""
        have = {number: len(trials.good) for number, trials in self._remaining.items()}
        return in_turns(have, {number: self.wanted(number) for number in self.trials})

    def next_round(self) -> dict[int, int]:
        """Return the new target number of results for each candidate that needs more trials."""
        if not self.ranking.order:
            return {}
        if counts := self.ranking.next_round():
            return counts
        # If rivals failed after the leader's last trial, the cluster may have broken. The leader
        # must succeed once more before it wins by default.
        number = self.ranking.order[0]
        good = self.trials[number].good
        dropped = [trials for trials in self.trials.values() if trials.given_up]
        if any(trials.failed[-1].record.order > good[-1].record.order for trials in dropped):
            return {number: len(good) + 1}
        return {}

    @property
    def _remaining(self) -> dict[int, Trials]:
        return {number: trials for number, trials in self.trials.items() if not trials.given_up}


def identity_of(number: int) -> str:
    """Return a candidate's key in the batch."""
    return f"{_IDENTITY_PREFIX}{number}"


def candidate_number(run: Run) -> int:
    """Return the number of the candidate that a trial belongs to."""
    return int(str(run.record.batch_job).removeprefix(_IDENTITY_PREFIX))


def current_state(
    runner: BatchRunner, request: TuningRequest, batch: Batch, ignored_ids: Collection[str]
) -> TuningState:
    """Refresh the trials. Failures of the runs in `ignored_ids` do not count as in a row."""
    numbers = range(1, len(request.candidates) + 1)
    counted = runner.tally(batch, map(identity_of, numbers))
    trials = [_trials_of(tally, request, ignored_ids) for tally in counted]
    return TuningState(batch, dict(zip(numbers, trials, strict=True)))


def job_ids(runs: Sequence[Run]) -> str:
    """Return the runs' job ids as a list for a message."""
    return ", ".join(str(run.record.job_id) for run in runs)


def _trials_of(tally: Tally, request: TuningRequest, ignored_ids: Collection[str]) -> Trials:
    runs = [run for run in tally.runs if run.status.state != NOT_SUBMITTED]
    ended = [run for run in runs if run.status.ended]
    good = [run for run in ended if not run.failed and _figure_of(run)]
    failed = [run for run in ended if run not in good and not _was_withdrawn(run)]
    last_success = good[-1].record.order if good else -math.inf
    in_a_row = [
        run
        for run in failed
        if run.record.order >= last_success and run.record.id not in ignored_ids
    ]
    given_up = _why_given_up(good, failed, in_a_row, request.trial_time_s)
    return Trials(runs, good, failed, in_a_row, given_up)


def _figure_of(run: Run) -> Measurement | None:
    """Return a run's main metric, or None if it has no value that can be ranked."""
    figure = main_figure(run.result, run.record.main_metric)
    return figure if figure and figure.value > 0 else None


def _oldest_first(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: run.record.order)


def _was_withdrawn(run: Run) -> bool:
    """Whether a trial has no result because the launcher withdrew it or the user cancelled it."""
    if stop := stop_of(run):
        return stop.reason == "withdrawn"
    return run.status.state == CANCELLED


def _why_given_up(
    good: Sequence[Run], failed: Sequence[Run], in_a_row: Sequence[Run], trial_time_s: int
) -> str | None:
    """Return why a candidate gets no more trials, or None if its failures may be bad luck."""
    cause = {run: _cause_of(run) for run in failed}
    too_large = [run for run in failed if cause[run].is_any(causes.MEMORY, causes.HOST_MEMORY)]
    if len(too_large) >= _TRIES_AT_A_LIMIT:
        return f"it does not fit: jobs {job_ids(too_large)} ran out of memory."
    timed_out = [run for run in failed if cause[run].is_any(causes.TIME)]
    too_slow = [run for run in timed_out if time_limit_s(run) >= trial_time_s]
    if len(too_slow) >= _TRIES_AT_A_LIMIT and not good:
        return f"jobs {job_ids(too_slow)} timed out. To try it again, give a longer --trial-time."
    own = [run for run in in_a_row if not cause[run].is_any(*_CLUSTER_FAULTS)]
    if len(own) < _MAX_FAILURES_IN_A_ROW:
        return None
    last = own[-1]
    fault = (last.fault or f"it reported no {last.record.main_metric}").rstrip(".")
    why = fault if cause[last] is causes.UNKNOWN else cause[last].summary
    return (
        f"it failed {len(own)} times in a row ({why}). See `llmb-run jobs show "
        f"{last.record.job_id}`."
    )


def _cause_of(run: Run) -> Cause:
    """Return why a trial has no result. If the launcher cancelled it, its reason is the cause."""
    stop = stop_of(run)
    if stop and stop.reason != "withdrawn":
        return causes.TIME if stop.reason == "time_limit" else causes.REQUEUES
    return diagnose(run) or causes.UNKNOWN


def _sample_of(run: Run) -> TrialSample:
    """Return a successful trial's rate and the conditions that it ran under."""
    result = run.result
    figure = _figure_of(run)
    assert result and figure
    software = {
        name: value
        for name, value in (result.versions | result.environment).items()
        if not _PER_JOB_VARIABLES.fullmatch(name)
    }
    platform = {name: software.pop(name, "") for name in _NODE_VERSIONS}
    images = run.record.settings.get("container_info", {}).get("images") or []
    return TrialSample(
        job_id=str(run.record.job_id),
        rate=figure.value if figure.better == "higher" else 1 / figure.value,
        order=run.record.order,
        nodes=frozenset(result.nodes),
        platform=platform | {"device": result.device or ""},
        software=software | {"image": ",".join(images), "code": _snapshot_of(run)},
    )


def _snapshot_of(run: Run) -> str:
    """Return the name of a trial's code snapshot: a hash of the job side and the workload."""
    script = run.dir / scheduler_class(run.record.scheduler).script_name
    with contextlib.suppress(FileNotFoundError):
        return ",".join(sorted(snapshots_named_in(script.read_text(errors="replace"))))
    return ""
