"""The runs that the gate leaves out of its verdicts, and the warnings that name them."""

from collections.abc import Collection, Iterator, Sequence

from llmb_run.gate.evidence import SinceBaseline
from llmb_run.gate.matching import Matcher, is_same_request
from llmb_run.gate.verdicts import first_few, named_jobs
from llmb_run.report.model import Configuration, Report, Verdict
from llmb_run.report.setups import by_setup, setup_of
from llmb_run.report.submissions import Submissions
from llmb_run.runs.run import Run
from llmb_run.runs.state import CANCELLED, COMPLETED


def abandoned_among(runs: Sequence[Run], submissions: Submissions, matcher: Matcher) -> set[Run]:
    """The cancelled runs of work that is not the baseline's, once a later batch has been sent.

    A user who cancels a mistyped job will not run it again, so it must not block the gate.
    """
    cancelled = [run for run in runs if run.status.state == CANCELLED]
    if not cancelled:
        return set()
    latest_batch = set(submissions.batches(runs)[-1])
    abandoned = set()
    for alike in by_setup([run for run in cancelled if run not in latest_batch]):
        setup = setup_of(alike)
        references = matcher.matching(setup, alike[-1].record.params)
        if not any(is_same_request(setup, reference) for reference in references):
            abandoned.update(alike)
    return abandoned


def abandoned_warnings(runs: Sequence[Run], abandoned: Collection[Run]) -> Iterator[str]:
    if in_order := [run for run in runs if run in abandoned]:
        yield f"Cancelled work that is not in the baseline was not judged: {named_jobs(in_order)}"


def no_result_warnings(runs: Sequence[Run], since: SinceBaseline) -> Iterator[str]:
    """Name the work whose last job gave no numbers, so that the baseline has none for it."""
    empty = {
        run
        for run in runs
        if run.status.state == COMPLETED and not run.result and not since.is_current(run)
    }
    identities = {run.identity for run in empty}
    alike = [run for run in runs if run.identity in identities]
    latest = [same[-1] for same in by_setup(alike)]
    names = [f"job {run.record.job_id} ({run.label})" for run in latest if run in empty]
    if names:
        yield f"Not judged, as it completed with no result: {first_few(names)}"


def no_reference_warnings(
    report: Report, unjudged: Sequence[Configuration], verdicts: Sequence[Verdict]
) -> Iterator[str]:
    """Name the work that the baseline lacks, unless it has a verdict for another reason."""
    with_verdict = {job_id for verdict in verdicts for job_id in verdict.job_ids}
    unjudged_runs = {configuration.run_ids[-1] for configuration in unjudged}
    for item in report.configurations:
        if item.run_ids[-1] in unjudged_runs and item.job_ids[-1] not in with_verdict:
            yield f"Not judged, as the baseline has no such work: {item.label}"
