"""Waiting for jobs, and showing how they ended."""

from collections.abc import Sequence

from llmb_run.cli.terminal.output import error, print_err, print_json, print_out, warn
from llmb_run.cli.terminal.progress import ProgressListener
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.records.result_block import result_block
from llmb_run.jobs.diagnosis.diagnose import UNKNOWN, diagnose
from llmb_run.jobs.run_batch import BatchRunner
from llmb_run.jobs.submitted import SubmittedJob
from llmb_run.runs.run import Run
from llmb_run.runs.state import COMPLETED


def wait_and_show(runs: Sequence[Run], cluster: Cluster, as_json: bool) -> int:
    """Wait, show the outcomes, and return the exit code: 2 if any has no valid result."""
    try:
        BatchRunner(cluster, warn, ProgressListener[None]()).wait(runs)
    except KeyboardInterrupt:
        print_err("The jobs are still running. Use `llmb-run jobs wait` or `llmb-run jobs cancel`.")
        raise
    if as_json:
        print_jobs_json(runs)
    for run in runs:
        if run.failed:
            error(describe_outcome(run))
        elif not as_json:
            print_out(describe_outcome(run))
    return 2 if any(run.failed for run in runs) else 0


def print_jobs_json(runs: Sequence[Run]) -> None:
    """Print submitted jobs as a JSON list."""
    print_json([SubmittedJob.of(run) for run in runs])


def describe_outcome(run: Run) -> str:
    """Describe a run's result, its state, or the likely cause of its failure."""
    job = f"{run.record.job_id}: {run.label}"
    state = run.status.state
    if run.result and run.fault is None:
        return result_block(f"job {job}", run.result, run.record.params)
    if not run.failed and state == COMPLETED:
        return f"Job {job} is {state}. Its log has no results that llmb-run can read."
    if not run.failed:
        return f"Job {job} is {state}."
    lines = [f"Job {job} is {state} and has no valid result: {str(run.fault).rstrip('.')}."]
    if cause := diagnose(run):
        lines.append(f"  Likely cause: {cause.summary}. {cause.advice}")
        lines += [f"    | {line}" for line in cause.lines]
    else:
        # A completed job did not crash, and the line above says why its result is invalid.
        if state != COMPLETED:
            lines.append(f"  Likely cause: {UNKNOWN.summary}. {UNKNOWN.advice}")
        if run.status.reason:
            lines.append(f"  Reason: {run.status.reason}")
    if run.result:
        lines += [f"  {finding.describe()}" for finding in run.result.findings]
    lines.append(f"  Log: {run.log}")
    return "\n".join(lines)
