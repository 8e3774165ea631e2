"""What has become of a tuning's trials so far, and which are missing."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import SystemFailure, Warn
from llmb_run.contract.records.result import Result
from llmb_run.jobs.tally import Tally, tallies
from llmb_run.runs import state
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import Run
from llmb_run.tune.failures import was_called_off, why_given_up
from llmb_run.tune.pairs import TrialSample
from llmb_run.tune.ranking import FIRST_RUNS, Ranking, in_turns
from llmb_run.tune.record import TuningRequest
from llmb_run.tune.samples import sample_of


@dataclass(frozen=True)
class Trials:
    """One candidate's runs, the oldest first."""

    # Also those that were cancelled, which are in neither of the next two lists.
    runs: list[Run]
    good: list[Run]
    failed: list[Run]
    # Why no more are sent, if the candidate is out.
    given_up: str | None

    @property
    def results(self) -> list[Result]:
        return [run.result for run in self.good if run.result]

    @cached_property
    def samples(self) -> list[TrialSample]:
        return [sample_of(run) for run in self.good]


@dataclass(frozen=True)
class TuningState:
    """All the trials of a tuning at one moment, by the number of their candidate from 1."""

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
        """Of the candidates that have a result and are not out."""
        return Ranking({n: trials.samples for n, trials in self._in_play.items() if trials.good})

    def wanted(self, number: int) -> int:
        """How many results the rounds so far have asked of a candidate."""
        planned = self.batch.jobs.get(identity_of(number))
        return planned["count"] if planned else FIRST_RUNS

    def missing(self) -> list[list[int]]:
        """A candidate's number for each result that the round lacks, turn by turn."""
        have = {number: len(trials.good) for number, trials in self._in_play.items()}
        return in_turns(have, {number: self.wanted(number) for number in self.trials})

    def next_round(self) -> dict[int, int]:
        """How many results each candidate that needs more should have."""
        if not self.ranking.order:
            return {}
        if counts := self.ranking.next_round():
            return counts
        # Before the first wins by default, it must still run where its rivals no longer did.
        number = self.ranking.order[0]
        good = self.trials[number].good
        out = [trials for trials in self.trials.values() if trials.given_up]
        if any(trials.failed[-1].record.order > good[-1].record.order for trials in out):
            return {number: len(good) + 1}
        return {}

    @property
    def _in_play(self) -> dict[int, Trials]:
        return {number: trials for number, trials in self.trials.items() if not trials.given_up}


def identity_of(number: int) -> str:
    """By which the batch knows a candidate."""
    return f"candidate-{number}"


def standing_of(
    cluster: Cluster, request: TuningRequest, batch: Batch, forgiven: Collection[str], warn: Warn
) -> TuningState:
    """Bring the trials up to date. What failed the `forgiven` run ids may be repaired since."""
    numbers = range(1, len(request.candidates) + 1)
    counted = tallies([(batch, identity_of(number)) for number in numbers], cluster, warn)
    if undecided := [problem for tally in counted for problem in tally.undecided]:
        raise SystemFailure(*undecided)
    trials = [_trials_of(tally, request, forgiven) for tally in counted]
    return TuningState(batch, dict(zip(numbers, trials, strict=True)))


def _trials_of(tally: Tally, request: TuningRequest, forgiven: Collection[str]) -> Trials:
    runs = _oldest_first(
        run for run in (*tally.kept, *tally.failed) if run.status.state != state.NOT_SUBMITTED
    )
    ended = [run for run in runs if run.status.ended]
    good = [run for run in ended if not run.failed and run.result and run.result.tokens_per_s]
    failed = [run for run in ended if run not in good and not was_called_off(run)]
    return Trials(runs, good, failed, why_given_up(failed, good, request.trial_time_s, forgiven))


def _oldest_first(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: run.record.order)
