"""`llmb-run jobs` and its subcommands."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import typer
from typer import Argument, Option

from llmb_run.cli import options
from llmb_run.cli.app import load_cluster, new_app
from llmb_run.cli.filters import RunFilter
from llmb_run.cli.options import with_option_groups
from llmb_run.cli.terminal.output import print_err, print_json, print_out, warn
from llmb_run.cli.views.jobs import job_details, jobs_table, print_jobs_json, wait_and_show
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import UserError
from llmb_run.contract.text import as_list
from llmb_run.jobs import submitted as jobs
from llmb_run.jobs import tracking
from llmb_run.jobs.diagnosis.diagnose import diagnose
from llmb_run.jobs.run_batch import BatchRunner
from llmb_run.jobs.secrets import log_scrubber
from llmb_run.jobs.traces import traces_of
from llmb_run.planning.flags import parse_env
from llmb_run.runs.logs.reading import read_from, tail_bytes
from llmb_run.runs.run import Run

app = new_app("List, follow, cancel and resume jobs.")

JobId = Annotated[str, Argument(metavar="ID", help="The job's id.")]
JobIds = Annotated[list[str], Argument(metavar="ID", help="The jobs' ids.")]


@app.callback(invoke_without_command=True)
@app.command("list")
@with_option_groups
def list_jobs(
    context: typer.Context,
    *,
    chosen: RunFilter,
    state: Annotated[
        str | None,
        Option("--state", metavar="STATES", help="Select these states, such as RUNNING,FAILED."),
    ] = None,
    last: Annotated[
        int | None, Option("--last", min=1, metavar="N", help="Show only the newest N jobs.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """List the jobs with their states and results."""
    if context.invoked_subcommand:
        return
    chosen = replace(chosen.with_acceptance(), states=as_list(state))
    every_run = tracking.current_runs(load_cluster(), warn)
    runs = chosen.apply(every_run)
    _show_list(runs[-last:] if last else runs, every_run, as_json)


@app.command()
def show(job_id: JobId, as_json: options.AsJson = False) -> None:
    """Show a job's settings, and its result or why it failed."""
    [run] = jobs.named_runs(load_cluster(), [job_id], warn)
    if as_json:
        cause = diagnose(run) if run.failed else None
        print_json({**vars(jobs.SubmittedJob.of(run)), "cause": cause, "traces": traces_of(run)})
    else:
        print_out(job_details(run))


@app.command()
def log(
    job_id: JobId,
    tail: Annotated[int, Option("--tail", min=0, metavar="N", help="Show the last N lines.")] = 200,
    follow: Annotated[
        bool, Option("-f", "--follow", help="Keep printing until the job ends.")
    ] = False,
    path: Annotated[bool, Option("--path", help="Print the log's path.")] = False,
    folder: Annotated[bool, Option("--dir", help="Print the job's directory.")] = False,
    every: Annotated[bool, Option("--list", help="Print the paths of all its logs.")] = False,
) -> None:
    """Print the end of a job's log."""
    cluster = load_cluster()
    [run] = jobs.named_runs(cluster, [job_id], warn)
    if folder:
        print_out(str(run.output_dir))
    elif every:
        print_out("\n".join(map(str, run.logs())))
    elif path:
        print_out(str(run.log))
    elif not run.log.exists() and (run.status.ended or not follow):
        raise UserError(f"Job {job_id} is {run.status.state} and has no log at {run.log}.")
    else:
        _print_log(run, cluster, tail, follow)


@app.command()
def wait(
    job_ids: Annotated[
        list[str] | None,
        Argument(metavar="ID", help="The jobs' ids. Default: all unfinished jobs."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Wait for jobs to end, and print their results."""
    cluster = load_cluster()
    if job_ids:
        runs = jobs.named_runs(cluster, job_ids, warn)
    else:
        runs = [run for run in tracking.current_runs(cluster, warn) if not run.status.ended]
    raise typer.Exit(wait_and_show(runs, cluster, as_json))


@app.command()
def cancel(job_ids: JobIds) -> None:
    """Cancel jobs. A job that uses checkpoints saves one first."""
    cluster = load_cluster()
    runs = jobs.named_runs(cluster, job_ids, warn)
    for run in runs:
        if run.status.ended:
            print_err(f"Job {run.record.job_id} has already ended: it is {run.status.state}.")
    for run in jobs.cancel(runs, cluster, warn):
        print_out(f"Cancelled job {run.record.job_id}.")


@app.command()
def resume(
    job_ids: JobIds,
    env: options.Env = None,
    wait: options.Wait = False,
    as_json: options.AsJson = False,
) -> None:
    """Continue ended jobs from their checkpoints, in the same directories."""
    from llmb_run.jobs.resume_run import resume_run  # slow to import

    cluster = load_cluster()
    runs = jobs.named_runs(cluster, job_ids, warn)
    say = print_err if as_json else print_out
    for run in runs:
        resume_run(run, cluster, parse_env(env or []), warn)
        say(f"Submitted job {run.record.job_id} to continue job {run.record.earlier_job_ids[-1]}.")
    if wait:
        raise typer.Exit(wait_and_show(runs, cluster, as_json))
    if as_json:
        print_jobs_json(runs)


@app.command()
def refresh(job_ids: JobIds, as_json: options.AsJson = False) -> None:
    """Query the scheduler again, and recompute the results."""
    runs = jobs.named_runs(load_cluster(), job_ids, warn, again=True)
    _show_list(runs, runs, as_json)


@app.command()
def rebuild() -> None:
    """Refresh all jobs, and import those that have only a llmb-config file."""
    from llmb_run.jobs.rebuild import rebuild as rebuild_records

    runs, adopted = rebuild_records(load_cluster(), warn)
    print_out(f"{len(runs)} job(s) are recorded, {len(adopted)} of them newly found.")


def _show_list(runs: Sequence[Run], every_run: Sequence[Run], as_json: bool) -> None:
    if as_json:
        print_jobs_json(runs)
    else:
        print_out(jobs_table(runs, every_run))


def _print_log(run: Run, cluster: Cluster, lines: int, follow: bool) -> None:
    scrubber = log_scrubber(run, cluster)
    source = run.log
    unfinished, offset = tail_bytes(source, lines)

    def write(data: bytes) -> None:
        text = scrubber.text(data.decode(errors="surrogateescape"))
        sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
        sys.stdout.buffer.flush()

    def print_new() -> None:
        nonlocal source, offset, unfinished
        if source != run.log:  # a retry has started a new log
            source = run.log
            offset = 0
        new = read_from(source, offset)
        offset += len(new)
        # Print only whole lines, since a secret that is split in two would not be masked.
        data = unfinished + new
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        unfinished = data[end:]
        write(data[:end])

    if follow:
        BatchRunner(cluster, warn).wait([run], on_tick=print_new)
    write(unfinished)
