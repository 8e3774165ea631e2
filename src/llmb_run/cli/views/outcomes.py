"""Waiting for jobs, and showing how they ended."""

from collections.abc import Sequence

from llmb_run.cli.terminal.output import error, print_err, print_json, print_out, warn
from llmb_run.cli.terminal.progress import showing_progress
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.records.result_block import result_block
from llmb_run.jobs.diagnosis.diagnose import UNKNOWN, diagnose
from llmb_run.jobs.submitted import SubmittedJob
from llmb_run.jobs.tracking import wait
from llmb_run.runs.run import Run
from llmb_run.runs.state import COMPLETED


def wait_and_show(runs: Sequence[Run], cluster: Cluster, as_json: bool) -> int:
    """Follow jobs to their end, and give the exit code: 2 if any has no valid result."""
    try:
        with showing_progress(runs) as update:
            wait(runs, cluster, warn, update)
    except KeyboardInterrupt:
        print_err("The jobs go on. `llmb-run jobs wait` follows them, and `jobs cancel` ends them.")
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
    """A run's result, or its state, or the likely cause of its failure."""
    job = f"{run.record.job_id}: {run.label}"
    state = run.status.state
    if run.result and run.fault is None:
        return result_block(f"job {job}", run.result, run.record.params)
    if not run.failed and state == COMPLETED:
        return f"Job {job} is {state}. Its log holds no numbers that llmb-run can read."
    if not run.failed:
        return f"Job {job} is {state}."
    lines = [f"Job {job} is {state} and has no valid result: {str(run.fault).rstrip('.')}."]
    if cause := diagnose(run):
        lines.append(f"  Likely cause: {cause.summary}. {cause.advice}")
        lines += [f"    | {line}" for line in cause.lines]
    else:
        # A job that completed was ended by nothing; the line above says what its result lacks.
        if state != COMPLETED:
            lines.append(f"  Likely cause: {UNKNOWN.summary}. {UNKNOWN.advice}")
        if run.status.reason:
            lines.append(f"  Reason: {run.status.reason}")
    if run.result:
        lines += [f"  {finding.describe()}" for finding in run.result.findings]
    lines.append(f"  Log: {run.log}")
    return "\n".join(lines)
