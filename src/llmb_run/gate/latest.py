"""Picking, from one setup's runs, those that show how it runs now."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from llmb_run.gate.baseline import Reference
from llmb_run.gate.matching import differences_in_work
from llmb_run.report.build import ValidRun
from llmb_run.report.model import Configuration, Setup
from llmb_run.report.setups import setup_of
from llmb_run.report.submissions import Submissions
from llmb_run.runs.record import Record
from llmb_run.runs.run import Run


@dataclass(frozen=True)
class SetupRuns:
    """One setup's runs since the baseline, the oldest first."""

    setup: Setup
    # Its latest batch, and the runs of other batches that have been sent or resumed since.
    latest: list[Run]
    earlier: list[Run]
    # Those of `latest` that are of the latest batch.
    of_latest_batch: frozenset[Run]

    @classmethod
    def pooled(cls, runs: Sequence[Run]) -> "SetupRuns":
        """All the runs, as if they were one batch."""
        return cls(setup_of(runs), list(runs), [], frozenset(runs))

    @classmethod
    def of(cls, runs: Sequence[Run], submissions: Submissions) -> "SetupRuns":
        batch = submissions.batches(runs)[-1]
        began_at = batch[0].record.order
        return cls(
            setup=setup_of(runs),
            latest=[run for run in runs if run.record.order >= began_at],
            earlier=[run for run in runs if run.record.order < began_at],
            of_latest_batch=frozenset(batch),
        )

    @property
    def newest(self) -> Record:
        return self.latest[-1].record

    def batches(self, runs: Sequence[ValidRun]) -> list[list[ValidRun]]:
        """Those of these latest runs that are of the latest batch, and then the others."""
        of_batch = [valid for valid in runs if valid[0] in self.of_latest_batch]
        resumed = [valid for valid in runs if valid[0] not in self.of_latest_batch]
        return [group for group in (of_batch, resumed) if group]


@dataclass
class CurrentSetup:
    """One setup's history, and the configurations that its latest runs make up."""

    history: SetupRuns
    configurations: list[tuple[Configuration, list[ValidRun]]]
    references: list[Reference]
    # The positions in `configurations` of those that a reference has judged.
    judged: set[int] = field(default_factory=set)

    def differences(self, configuration: Configuration, reference: Reference) -> list[str]:
        return differences_in_work(configuration, reference, self.history.newest.params)


def newest_parts(runs: Sequence[ValidRun], submissions: Submissions) -> Iterator[list[ValidRun]]:
    """The newest runs of a batch, wherever the older ones could hide them. The most come first.

    That is so where a batch was resumed later. With no batch on record, any run may have begun one.
    """
    newest = runs[-1][0]
    if newest.record.batch is not None:
        first = submissions.first_of(newest)
        resumed = [valid for valid in runs if submissions.first_of(valid[0]) is first]
        if len(resumed) < len(runs):
            yield resumed
        return
    counts = [1, 2, 3]
    while counts[-1] < len(runs):
        counts.append(2 * counts[-1])
    for count in reversed(counts):
        if count < len(runs):
            yield list(runs[-count:])
