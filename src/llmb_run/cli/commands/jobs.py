"""`llmb-run jobs` and its subcommands."""

import sys
import time
from collections.abc import Sequence
from typing import Annotated

import typer
from typer import Argument, Option

from llmb_run.cli import options
from llmb_run.cli.app import new_app
from llmb_run.cli.context import load_cluster
from llmb_run.cli.output import print_err, print_json, print_out, table, warn
from llmb_run.cli.waiting import describe_outcome, wait_for
from llmb_run.config.cluster import Cluster
from llmb_run.config.resources import clock
from llmb_run.contract.errors import UserError
from llmb_run.launch import tracking
from llmb_run.results.diagnosis import diagnose
from llmb_run.results.filters import Filter
from llmb_run.runs.logs import read_from, tail_bytes
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store, find

app = new_app("Show, follow, cancel and resume jobs.")

JobId = Annotated[str, Argument(metavar="ID")]
JobIds = Annotated[list[str], Argument(metavar="ID...")]
_HEADER = [
    "WORKLOAD",
    "DTYPE",
    "SCALE",
    "JOB",
    "PROFILE",
    "SUBMITTED",
    "STATE",
    "ELAPSED",
    "S/ITER",
    "TFLOPS/GPU",
    "TOKENS/S",
    "NOTE",
]


@app.callback(invoke_without_command=True)
@app.command("list")
def list_jobs(
    context: typer.Context,
    workload: options.Workload = None,
    model_size: options.ModelSize = None,
    dtype: options.Dtype = None,
    scale: options.Scale = None,
    state: Annotated[
        str | None, Option("--state", metavar="STATES", help="Such as RUNNING,FAILED.")
    ] = None,
    since: options.Since = None,
    last: Annotated[
        int | None, Option("--last", min=1, metavar="N", help="Only the newest N.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """List the jobs with their states and results."""
    if context.invoked_subcommand is None:
        runs = tracking.current_runs(load_cluster(), warn)
        _show_list(
            Filter(workload, model_size, dtype, scale, state, since).applied(runs)[-(last or 0) :],
            as_json,
        )


@app.command()
def show(job_id: JobId, as_json: options.AsJson = False) -> None:
    """Show one job's settings, and its result or the likely cause of its failure."""
    _, [run] = _named([job_id])
    if as_json:
        cause = diagnose(run) if run.failed else None
        print_json(run.to_json() | {"cause": cause and vars(cause)})
        return
    record = run.record
    facts = {
        "Job": " ".join(
            [str(record.job_id), *(f"(earlier {id_})" for id_ in record.earlier_job_ids)]
        ),
        "Workload": run.label,
        "State": run.status.state,
        "Submitted": _when(run),
        "Elapsed": run.status.elapsed_s and clock(run.status.elapsed_s),
        "Nodes": ", ".join(run.result["nodes"]) if run.result else None,
        "Parameters": " ".join(f"{name}={value}" for name, value in record.overrides.items()),
        "Variables": " ".join(f"{name}={value}" for name, value in record.env.items()),
        "Directory": run.output_dir,
        "Log": run.log,
    }
    print_out("\n".join(f"{name + ':':<12}{value}" for name, value in facts.items() if value))
    print_out("\n" + describe_outcome(run))


@app.command()
def log(
    job_id: JobId,
    tail: Annotated[int, Option("--tail", min=0, metavar="N", help="Lines to show.")] = 200,
    follow: Annotated[
        bool, Option("-f", "--follow", help="Keep printing until the job ends.")
    ] = False,
    path: Annotated[bool, Option("--path", help="Print the log's path.")] = False,
    folder: Annotated[bool, Option("--dir", help="Print the job's directory.")] = False,
    every: Annotated[bool, Option("--list", help="Print the paths of all its logs.")] = False,
) -> None:
    """Print the end of a job's log."""
    cluster, [run] = _named([job_id])
    if path or folder or every:
        print_out(
            "\n".join(map(str, [run.output_dir] if folder else run.logs() if every else [run.log]))
        )
        return
    if not run.log.exists() and (run.status.ended or not follow):
        raise UserError(f"Job {job_id} is {run.status.state} and has no log at {run.log}.")
    source = run.log
    text, offset = tail_bytes(source, tail)

    def print_new() -> None:
        nonlocal source, offset
        if source != run.log:  # a retry has begun a log of its own
            source, offset = run.log, 0
        offset += _write(read_from(source, offset))

    _write(text)
    if follow:
        tracking.wait([run], cluster, warn, print_new)


@app.command()
def wait(
    job_ids: Annotated[list[str] | None, Argument(metavar="[ID...]")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Wait for these jobs, or for all that have not ended."""
    cluster, runs = _named(job_ids or [])
    if not job_ids:
        runs = [run for run in tracking.current_runs(cluster, warn) if not run.status.ended]
    raise typer.Exit(wait_for(runs, cluster, as_json))


@app.command()
def cancel(job_ids: JobIds) -> None:
    """End jobs. Those that keep checkpoints write one first."""
    cluster, runs = _named(job_ids)
    for run in runs:
        if run.status.ended:
            print_err(f"Job {run.record.job_id} has already ended: it is {run.status.state}.")
    for scheduler, group in tracking.by_scheduler(
        [r for r in runs if not r.status.ended], cluster, warn
    ):
        scheduler.cancel(group)
        print_out("\n".join(f"Cancelled job {run.record.job_id}." for run in group))


@app.command()
def resume(
    job_ids: JobIds,
    env: options.Env = None,
    wait: options.Wait = False,
    as_json: options.AsJson = False,
) -> None:
    """Continue ended jobs from their checkpoints, in the same directories."""
    from llmb_run.launch.resume import resume_run
    from llmb_run.planning.flags import parse_env

    cluster, runs = _named(job_ids)
    for run in runs:
        resume_run(run, cluster, parse_env(env or []), warn)
        (print_err if as_json else print_out)(
            f"Submitted job {run.record.job_id} to continue job {run.record.earlier_job_ids[-1]}."
        )
    if wait:
        raise typer.Exit(wait_for(runs, cluster, as_json))
    if as_json:
        print_json([run.to_json() for run in runs])


@app.command()
def refresh(job_ids: JobIds, as_json: options.AsJson = False) -> None:
    """Ask the scheduler again, and work the results out anew."""
    _show_list(_named(job_ids, again=True)[1], as_json)


@app.command()
def rebuild() -> None:
    """Refresh all jobs, and add those that only a llmb-config file tells of."""
    from llmb_run.launch.rebuild import rebuild as rebuild_records

    runs, adopted = rebuild_records(load_cluster(), warn)
    print_out(f"{len(runs)} job(s) are on record, {len(adopted)} of them newly found.")


def _named(job_ids: Sequence[str], again: bool = False) -> tuple[Cluster, list[Run]]:
    cluster = load_cluster()
    known = Store(cluster.config.llmb_install).load(warn)
    tracking.refresh([run for run in known if run.record.job_id is None], cluster, warn)
    runs = list(dict.fromkeys(find(known, job_id) for job_id in job_ids))
    tracking.refresh(runs, cluster, warn, again)
    return cluster, runs


def _show_list(runs: Sequence[Run], as_json: bool) -> None:
    if as_json:
        print_json([run.to_json() for run in runs])
    else:
        print_out(table(_HEADER, [_row(run) for run in runs]) if runs else "No jobs.")


def _row(run: Run) -> list[str]:
    record, status, result = run.record, run.status, run.result
    numbers, remark = ["-"] * 3, status.reason if status.reason != "None" else None
    if result and run.fault is None:
        values = (
            (result["step_time_s"]["mean"], ".3f"),
            (result["tflops_per_device"], ".4g"),
            (result["tokens_per_s"], ".0f"),
        )
        numbers = ["-" if value is None else format(value, style) for value, style in values]
        slow = dict.fromkeys(
            rank["host"] for rank in result["ranks"] if rank["rank"] in result["slow_ranks"]
        )
        remark = f"slow: {','.join(slow)}" if slow else "stand-in" if result["stand_ins"] else None
    elif run.failed:
        remark = f"invalid: {' '.join(str(run.fault).split())[:100]}"
    return [
        f"{record.workload}_{record.model_size}",
        record.dtype,
        str(record.scale),
        record.job_id or "-",
        "yes" if record.profile else "no",
        _when(run),
        status.state,
        "-" if status.elapsed_s is None else clock(status.elapsed_s),
        *numbers,
        remark or "",
    ]


def _when(run: Run) -> str:
    return time.strftime("%Y-%m-%dT%H:%M", time.localtime(run.record.submitted_at))


def _write(data: bytes) -> int:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
    return len(data)
