"""What has become of a tuning's trials so far, and what they have cost."""

from collections.abc import Collection
from dataclasses import dataclass

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.config.resources import seconds
from llmb_run.contract.errors import SystemFailure
from llmb_run.contract.result import Result
from llmb_run.results import diagnosis_causes as causes
from llmb_run.results.diagnosis import diagnose
from llmb_run.results.ranking import Ranking
from llmb_run.runs import state
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import Run
from llmb_run.workflows.tally import Tally, tallies
from llmb_run.workflows.tune.record import Request

# One failure may be the cluster's doing.
_FAILURES_TO_GIVE_UP = 2


@dataclass(frozen=True)
class Trials:
    """One candidate's runs."""

    good: list[Run]
    live: list[Run]
    failed: list[Run]
    # Why no more are sent, if the candidate is out.
    given_up: str | None

    @property
    def results(self) -> list[Result]:
        return [run.result for run in self.good if run.result]

    @property
    def rates(self) -> list[float]:
        return [result.tokens_per_s for result in self.results if result.tokens_per_s]

    @property
    def runs(self) -> list[Run]:
        runs = [*self.good, *self.live, *self.failed]
        return sorted(runs, key=lambda run: run.record.submitted_at)


@dataclass(frozen=True)
class Standing:
    """All the trials of a tuning at one moment, by the number of their candidate from 1."""

    batch: Batch
    trials: dict[int, Trials]

    @property
    def runs(self) -> list[Run]:
        return [run for trials in self.trials.values() for run in trials.runs]

    @property
    def spent_device_hours(self) -> float:
        return sum(run.record.scale * _seconds_held(run) for run in self.runs) / 3600

    def ranking(self) -> Ranking:
        """Of the candidates that have a result and are not out."""
        running = {n: trials for n, trials in self.trials.items() if not trials.given_up}
        return Ranking({n: trials.rates for n, trials in running.items() if trials.rates})

    def wanted(self, number: int) -> int:
        """How many runs the rounds so far have asked of a candidate."""
        planned = self.batch.jobs.get(identity_of(number))
        return planned["count"] if planned else 1

    def missing(self) -> list[int]:
        """A candidate's number for each run that the round lacks.

        They take turns, so that a drift in the cluster's speed touches all alike.
        """
        turns = [
            (turn, number)
            for number, trials in self.trials.items()
            if not trials.given_up
            for turn in range(len(trials.good) + len(trials.live), self.wanted(number))
        ]
        return [number for _, number in sorted(turns)]

    def next_round(self) -> dict[int, int]:
        """How many runs each candidate that needs more should have."""
        # A slow node may be all that is wrong with these.
        doubtful = [
            number
            for number, trials in self.trials.items()
            if any(result.slow_ranks for result in trials.results)
        ]
        return self.ranking().next_round(doubtful)


def identity_of(number: int) -> str:
    """By which the batch knows a candidate."""
    return f"candidate-{number}"


def standing_of(
    cluster: Cluster, request: Request, batch: Batch, forgiven: Collection[str], warn: Warn
) -> Standing:
    """Bring the trials up to date. What failed the `forgiven` run ids may be repaired since."""
    numbers = range(1, len(request.candidates) + 1)
    counted = tallies([(batch, identity_of(number)) for number in numbers], cluster, warn)
    if undecided := [problem for tally in counted for problem in tally.undecided]:
        raise SystemFailure(*undecided)
    trials = [_trials_of(tally, request, forgiven) for tally in counted]
    return Standing(batch, dict(zip(numbers, trials, strict=True)))


def _trials_of(tally: Tally, request: Request, forgiven: Collection[str]) -> Trials:
    ended = [run for run in tally.kept if run.status.ended]
    good = [run for run in ended if run.result and run.result.tokens_per_s]
    failed = [run for run in tally.failed if run.status.state != state.NOT_SUBMITTED]
    failed += [run for run in ended if run not in good]
    live = [run for run in tally.kept if not run.status.ended]
    return Trials(good, live, failed, _why_given_up(failed, bool(good), request, forgiven))


def _why_given_up(
    failed: list[Run], has_run: bool, request: Request, forgiven: Collection[str]
) -> str | None:
    failures = 0
    for run in failed:
        cause = diagnose(run) or causes.UNKNOWN
        job = f"job {run.record.job_id}"
        if cause.summary == causes.MEMORY.summary:
            return f"it does not fit: {job} ran out of memory."
        is_too_slow = cause.summary == causes.TIME.summary and not has_run
        if is_too_slow and _time_limit_s(run) >= request.trial_time_s:
            return f"{job} met its time limit. A longer --trial-time tries it again."
        if run.record.id not in forgiven and run.status.state != state.CANCELLED:
            failures += 1
        if failures == _FAILURES_TO_GIVE_UP:
            fault = (run.fault or "it counted no tokens").rstrip(".")
            why = fault if cause is causes.UNKNOWN else cause.summary
            return f"it failed twice ({why}). See `llmb-run jobs show {run.record.job_id}`."
    return None


def _seconds_held(run: Run) -> int:
    """A run that has started, and whose end nobody saw, is charged its whole limit."""
    if run.status.elapsed_s is not None:
        return run.status.elapsed_s
    return _time_limit_s(run) if run.script_status() else 0


def _time_limit_s(run: Run) -> int:
    return seconds(run.record.overrides["time_limit"])
