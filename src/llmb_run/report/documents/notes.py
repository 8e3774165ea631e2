"""The sentences that go with a report's tables."""

from collections.abc import Sequence

from llmb_run.contract.records.slow_parts import nodes_to_avoid
from llmb_run.contract.text import first_few
from llmb_run.report.model import JobFinding, Report
from llmb_run.runs.run import Run
from llmb_run.schedulers.base import exclusion_flag


def attention_notes(report: Report, runs: Sequence[Run]) -> list[str]:
    """Return what someone accepting the cluster should look at, the most serious first."""
    notes = [*open_finding_notes(report), *exclusion_notes(report.findings, runs)]
    named = {node for finding in report.findings for node in finding.nodes}
    if slow := [item for item in report.node_speeds if item.is_slow and item.node not in named]:
        listed = first_few(
            [f"{item.node} at {item.speed:.0%} in {item.jobs} job(s)" for item in slow]
        )
        notes.append(f"Slower than other nodes in the same work: {listed}. Test with `accept`.")
    if failed := [item.node for item in report.node_speeds if item.accept == "fail"]:
        notes.append(f"Failed `accept`, and not cleared by a retest: {first_few(failed)}.")
    if invalid := [run for run in report.invalid if run.retested_by is None]:
        notes.append(f"{len(invalid)} run(s) gave no valid result.")
    for item in report.configurations:
        if item.outliers:
            job_ids = first_few([str(job_id) for job_id in item.outliers])
            notes.append(f"Outlier among the repeats of {item.label}: job {job_ids}.")
    return notes


def finding_notes(findings: Sequence[JobFinding]) -> list[str]:
    """Describe the findings that no retest has cleared, failures first."""
    failing_first = sorted(_open(findings), key=lambda finding: finding.severity != "fail")
    return list(dict.fromkeys(finding.describe(finding.job_id) for finding in failing_first))


def open_finding_notes(report: Report) -> list[str]:
    """Describe the open findings of the report's runs, and then those of earlier runs.

    Of the earlier ones, only the latest for each other check and place is shown.
    """
    places = {(finding.check, *finding.nodes) for finding in _open(report.findings_of_runs)}
    earlier = {(item.check, *item.nodes): item for item in _open(report.earlier_findings)}
    notes = finding_notes(report.findings_of_runs)
    for place, finding in earlier.items():
        if place not in places:
            text = finding.describe(finding.job_id).removeprefix("FAIL: ")
            notes.append(f"Found earlier, and not tested since: {text}")
    return notes


def exclusion_notes(findings: Sequence[JobFinding], runs: Sequence[Run]) -> list[str]:
    """Name the nodes to avoid, as a flag for the latest run's scheduler if it has one."""
    if not (avoided := nodes_to_avoid(_open(findings))):
        return []
    name, nodes = avoided
    flag = exclusion_flag(runs[-1].record.scheduler if runs else None, nodes)
    return [f"{name}: {flag or ', '.join(nodes)}"]


def retest_notes(report: Report) -> list[str]:
    """Return a line for each part that failed and has since passed, and one for such jobs."""
    last_faults = {
        (" - ".join(finding.nodes) or finding.part, finding.check): finding
        for finding in report.findings
        if finding.retested_by
    }
    notes = [
        f"Retested: {place} failed {check} in job {finding.job_id}, and passed when retested in "
        f"job {finding.retested_by}."
        for (place, check), finding in last_faults.items()
    ]
    jobs = [f"{run.job_id} (by {run.retested_by})" for run in report.invalid if run.retested_by]
    if jobs:
        notes.append(f"Failed, then retested and passed: job {first_few(jobs[::-1])}.")
    return notes


def minor_notes(report: Report) -> list[str]:
    """Return the remarks that need no action."""
    notes = [
        f"Step spikes in the latest run of {item.label}: {item.step_spikes.describe()}."
        for item in report.configurations
        if item.step_spikes
    ]
    if report.earlier_job_ids:
        notes.append(
            f"{len(report.earlier_job_ids)} earlier run(s) since the baseline are in neither "
            "table. Add --all-runs to include them."
        )
    return notes


def _open(findings: Sequence[JobFinding]) -> list[JobFinding]:
    return [finding for finding in findings if finding.retested_by is None]
