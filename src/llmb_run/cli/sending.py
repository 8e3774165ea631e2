"""Sending a batch, and telling the user exactly what went in."""

import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import Event

import typer

from llmb_run.cli.app import report_error
from llmb_run.cli.dispatch import Mode, job_list, planned_json, show_plan
from llmb_run.cli.output import error, print_err, print_json, print_out, warn
from llmb_run.cli.waiting import wait_for
from llmb_run.config.cluster import Cluster
from llmb_run.contract.errors import LlmbError
from llmb_run.launch.resume import split_batch
from llmb_run.launch.scheduler import Halted, Refused
from llmb_run.launch.submission import Submitter
from llmb_run.planning.job import Job
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store


def send(planned: Sequence[Job], cluster: Cluster, mode: Mode) -> None:
    submitter, jobs = Submitter(cluster, warn, mode.dump_env), list(planned)
    tell = print_err if mode.as_json or mode.show_script else print_out
    batch, kept = None, list[Run]()
    if mode.resume:
        batch = Batch.latest(Store(cluster.config.llmb_install), {job.identity() for job in jobs})
        if batch:
            kept, jobs = split_batch(batch, jobs, cluster, warn)
        tell(f"{len(planned) - len(jobs)} of {len(planned)} jobs are done or under way.")
    if mode.show_script:
        _show_scripts(jobs, submitter, mode)
    elif mode.test_only:
        _test_only(jobs, submitter)
    elif mode.dry_run:
        show_plan(jobs, mode)
    else:
        submitter.check(jobs)
        tell(job_list(jobs, mode.heading))
        sent, code = _submit_all(jobs, submitter, _open_batch(planned, cluster, batch), mode)
        if code != 130 and (job_id := submitter.submit_postprocessing(sent)):
            print_err(f"Job {job_id} will finalise the results.")
        if mode.wait and code != 130:
            code = wait_for([*kept, *sent], cluster, mode.as_json) or code
        elif mode.as_json:
            print_json([run.to_json() for run in sent])
        raise typer.Exit(code)


def _show_scripts(jobs: Sequence[Job], submitter: Submitter, mode: Mode) -> None:
    scripts = list(submitter.scripts(jobs))
    if mode.as_json:
        print_json(
            [
                planned_json(job) | {"script": script}
                for job, script in zip(jobs, scripts, strict=True)
            ]
        )
    else:
        print("\n".join(scripts), end="")
    print_err("Nothing was submitted.")


def _test_only(jobs: Sequence[Job], submitter: Submitter) -> None:
    for job, answer in submitter.test_only(jobs):
        print_out(f"{job.name} at scale {job.scale}: {answer}")


def _open_batch(jobs: Sequence[Job], cluster: Cluster, batch: Batch | None) -> Batch:
    """Record the plan in the batch that is being resumed, or in a new one."""
    batch = batch or Batch.create(Store(cluster.config.llmb_install))
    counts = Counter(job.identity() for job in jobs)
    batch.plan({(key := job.identity()): job.describe() | {"count": counts[key]} for job in jobs})
    return batch


def _submit_all(
    jobs: Sequence[Job], submitter: Submitter, batch: Batch, mode: Mode
) -> tuple[list[Run], int]:
    sent, code = list[Run](), 0
    try:
        with _first_interrupt_deferred() as interrupted:
            for job in jobs:
                try:
                    run = submitter.submit(job, batch)
                except Refused as refusal:
                    error(f"{job.name} at scale {job.scale} was not submitted: {refusal}")
                    code = 2
                    if isinstance(refusal, Halted):
                        break
                else:
                    if run is None:
                        warn("Another llmb-run is sending the same batch, and has taken some jobs.")
                    else:
                        sent.append(run)
                        (print_err if mode.as_json else print_out)(
                            f"Submitted job {run.record.job_id}: {run.label} in {run.output_dir}"
                        )
                if interrupted.is_set():
                    raise KeyboardInterrupt
    except KeyboardInterrupt:
        code = 130
    except (LlmbError, OSError) as failure:
        code = report_error(failure)
    if code and len(sent) < len(jobs):
        error(
            f"{len(sent)} of {len(jobs)} jobs went in; {len(jobs) - len(sent)} failed or were not "
            "tried. `llmb-run submit --resume` sends what is missing."
        )
    return sent, code


@contextmanager
def _first_interrupt_deferred() -> Iterator[Event]:
    """Ctrl-C lets the job in hand get its record. A second one stops at once."""
    interrupted = Event()

    def handle(number: int, frame: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
