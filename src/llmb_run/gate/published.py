"""`compare --baseline published`: judging NVIDIA's recipes by the figures that NVIDIA publishes.

A row that matches becomes a hand-written reference for exactly the runs that match it, so all the
gate's rules apply. A recipe that matches no row is inconclusive at best.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.text import first_few
from llmb_run.gate.baseline import Baseline, Reference
from llmb_run.gate.compare import GateSettings
from llmb_run.gate.judged_runs import JudgedRuns
from llmb_run.gate.rules import Gate, Judged
from llmb_run.gate.verdicts import blank, downgrade
from llmb_run.recipes.published.matching import NearestRow, is_training_recipe, nearest_row
from llmb_run.report.build import build_report
from llmb_run.report.key import ConfigurationKey, by_setup, setup_of, with_qualifiers
from llmb_run.report.model import Comparison
from llmb_run.report.retests import Retests
from llmb_run.report.selection import PlannedWork, RunSelection, Submissions, identity_of
from llmb_run.runs.run import Run
from llmb_run.runs.store import Damage

PUBLISHED = "published"


@dataclass(frozen=True)
class _SomeRuns(RunSelection):
    """Some of a selection's runs, with the damage and the plans that may concern them."""

    only: Sequence[Run] = ()
    damage: Sequence[Damage] = ()
    planned: Sequence[PlannedWork] = ()

    @cached_property
    def runs(self) -> list[Run]:
        return list(self.only)

    def damaged(self) -> Iterator[Damage]:
        return iter(self.damage)

    def planned_work(self, after: float) -> Iterator[PlannedWork]:
        return iter(self.planned)


def compare_with_published(
    selection: RunSelection, settings: GateSettings, warn: Warn
) -> Comparison:
    """Judge the latest runs of each training recipe. Other work gets a verdict only if it fails."""
    recipes = [run for run in selection.runs if is_training_recipe(run)]
    if not recipes:
        raise UserError(
            "NVIDIA's published figures apply only to its own training recipes, and no selected "
            "run is of one. For the bundled workloads, use a report or an archive as the baseline."
        )
    judge = _PublishedJudge(selection, settings)
    others = [run for run in selection.runs if not is_training_recipe(run)]
    judged = [item for same in by_setup(recipes) for item in judge.recipe(same)]
    judged += judge.others(others, recipes)
    if names := list(dict.fromkeys(run.label for run in others)):
        warn(f"Not judged because it is not one of NVIDIA's training recipes: {first_few(names)}")
    subjects = with_qualifiers([item.subject for item in judged])
    verdicts = [
        replace(item.verdict, qualifiers=subject.qualifiers)
        for item, subject in zip(judged, subjects, strict=True)
    ]
    latest = {run for same in by_setup(selection.runs) for run in judge.latest(same)}
    runs = selection.runs
    report = build_report(
        [run for run in runs if run in latest], Retests(runs, Submissions(runs), selection)
    )
    earlier = [run.record.job_id for run in runs if run not in latest and run.fault is None]
    return Comparison(verdicts, settings.threshold, replace(report, earlier_job_ids=earlier))


class _PublishedJudge:
    def __init__(self, selection: RunSelection, settings: GateSettings) -> None:
        self._selection = selection
        self._settings = settings
        self._damage = list(selection.damaged())
        self._planned = list(selection.planned_work(after=-math.inf))

    def latest(self, same_setup: Sequence[Run]) -> list[Run]:
        """Return the runs of one setup that the gate judges."""
        if self._settings.all_runs:
            return list(same_setup)
        began_at = Submissions(same_setup).latest_batch(same_setup)[0].record.order
        return [run for run in same_setup if run.record.order >= began_at]

    def recipe(self, same_setup: Sequence[Run]) -> Iterator[Judged]:
        """Judge one setup. After an update of its recipe, its runs may have different rows."""
        latest = self.latest(same_setup)
        deciding = [run for run in latest if run.fault is None] or latest[-1:]
        for nearest in dict.fromkeys(map(nearest_row, deciding)):
            runs = [run for run in same_setup if run.fault or nearest_row(run) == nearest]
            yield from self._against(nearest, runs)

    def others(self, runs: Sequence[Run], recipes: Sequence[Run]) -> list[Judged]:
        """Return the faults of the other runs, and the damage that no recipe's verdict has."""
        covered = {run.identity for run in recipes}
        damage = [item for item in self._damage if identity_of(item) not in covered]
        return self._apply_rules(runs, damage, [])

    def _against(self, nearest: NearestRow, runs: Sequence[Run]) -> list[Judged]:
        identity = runs[0].identity
        damage = [item for item in self._damage if identity_of(item) in (identity, None)]
        row = nearest.row
        if row and nearest.is_match:
            names = ("workload", "model_size", "dtype", "scale")
            values = dict(zip(names, identity, strict=True))
            values |= {"tflops_per_device": row.tflops_per_device}
            judged = self._apply_rules(runs, damage, [Reference.model_validate(values)])
            note = f"the baseline is NVIDIA's figure for {row.describe()}"
            return [
                item
                if item.verdict.verdict == "pass"
                else replace(item, verdict=downgrade(item.verdict, "inconclusive", note))
                for item in judged
            ]
        if row:
            reason = (
                f"no published figure matches; the nearest is {row.tflops_per_device:,} TFLOPS for "
                f"{row.describe()}, and these runs differ: {'; '.join(nearest.differences)}"
            )
        else:
            reason = "NVIDIA publishes no figure for this model"
        setup = setup_of(runs)
        unjudged = replace(blank(setup), job_ids=[run.record.job_id for run in self.latest(runs)])
        return [
            replace(item, verdict=downgrade(item.verdict, "inconclusive", reason))
            for item in self._apply_rules(runs, damage, []) or [Judged(setup, unjudged)]
        ]

    def _apply_rules(
        self, runs: Sequence[Run], damage: Sequence[Damage], references: list[Reference]
    ) -> list[Judged]:
        selection, settings = self._selection, self._settings
        identities = {run.identity for run in runs}
        planned = [
            work
            for work in self._planned
            if ConfigurationKey.of_plan(work.job).identity in identities
        ]
        part = _SomeRuns(
            selection.records, selection.chosen, selection.store, runs, damage, planned
        )
        # The plans have been read, and this knows which of them could not be.
        vars(part)["plans"] = selection.plans
        # A baseline's file needs a configuration, but here there may be none.
        baseline = Baseline.model_construct(configurations=references)
        judged_runs = JudgedRuns(part, baseline, references, settings.all_runs)
        return list(Gate(judged_runs, settings.threshold, settings.max_age_s).judge(references))
