"""Submitting planned jobs, or showing what would be submitted."""

from collections.abc import Sequence

import typer

from llmb_run.cli.app import report_error
from llmb_run.cli.options import SubmitMode
from llmb_run.cli.terminal.output import error, print_err, print_json, print_out, warn
from llmb_run.cli.views.jobs import print_jobs_json, wait_and_show
from llmb_run.cli.views.plan import job_list, planned_json, show_plan
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import LlmbError
from llmb_run.jobs.resume import remaining_work, rest_of_last_batch
from llmb_run.jobs.run_batch import BatchRunner, Listener, Work
from llmb_run.jobs.submission import Submitter
from llmb_run.planning.flags import Flags
from llmb_run.planning.job import Job
from llmb_run.runs.run import Run
from llmb_run.runs.tags import check_tag


def send_or_show(jobs: Sequence[Job], cluster: Cluster, mode: SubmitMode) -> None:
    """Submit or show the jobs, as the flags of `submit` or `exemplar` ask."""
    work = remaining_work(jobs, cluster, warn) if mode.resume else Work.new(jobs)
    _send_or_show(work, cluster, mode)


def resume_last_batch(cluster: Cluster, flags: Flags, mode: SubmitMode) -> None:
    """Submit or show the rest of the last batch, for a `submit --resume` with no selection."""
    check_tag(mode.tag)
    _send_or_show(rest_of_last_batch(cluster, flags, warn), cluster, mode)


def _send_or_show(work: Work, cluster: Cluster, mode: SubmitMode) -> None:
    printer = _Printer(mode)
    if mode.resume:
        printer.say(f"{work.done} of {work.total} jobs are done or under way.")
    if mode.show_script or mode.test_only or mode.dry_run:
        for problem in work.undecided:
            warn(f"Would not be sent again: {problem}")
    if mode.show_script:
        _show_scripts(work.to_send, cluster, mode)
    elif mode.test_only:
        for job, answer in Submitter(cluster, warn, mode.dump_env).test_only(work.to_send):
            print_out(f"{job.name} at scale {job.scale}: {answer}")
    elif mode.dry_run:
        show_plan(work.to_send, mode.heading, mode.as_json)
    else:
        raise typer.Exit(_send(work, cluster, mode, printer))


class _Printer(Listener[None]):
    def __init__(self, mode: SubmitMode) -> None:
        self._heading = mode.heading
        # Keep stdout free for JSON and scripts.
        self.say = print_err if mode.as_json or mode.show_script else print_out

    def checked(self, jobs: Sequence[Job]) -> None:
        self.say(job_list(jobs, self._heading))

    def submitted(self, run: Run) -> None:
        try:
            self.say(f"Submitted job {run.record.job_id}: {run.label} in {run.output_dir}")
        except BrokenPipeError as closed:
            report_error(closed)  # otherwise Python would fail to flush stdout as it exits
            raise

    def failed(self, error: LlmbError) -> None:
        report_error(error)


def _show_scripts(jobs: Sequence[Job], cluster: Cluster, mode: SubmitMode) -> None:
    scripts = list(Submitter(cluster, warn, mode.dump_env).scripts(jobs))
    if mode.as_json:
        pairs = zip(jobs, scripts, strict=True)
        print_json([planned_json(job) | {"script": script} for job, script in pairs])
    else:
        print("\n".join(scripts), end="")
    print_err("Nothing was submitted.")


def _send(work: Work, cluster: Cluster, mode: SubmitMode, printer: _Printer) -> int:
    """Submit the jobs, and return the exit code."""
    submission = BatchRunner(cluster, warn, printer).submit(work, mode.tag, mode.dump_env)
    sent = submission.sent
    code = submission.errors[-1].exit_code if submission.errors else 0
    if submission.interrupted:
        code = 130
    if code and len(sent) < len(work.slots):
        # A resume that selects its jobs may continue an older batch than the last.
        command = "The same command" if mode.resume else "`llmb-run submit --resume`"
        error(
            f"{len(sent)} of {len(work.slots)} jobs were submitted; {len(work.slots) - len(sent)} "
            f"failed or were not tried. {command} submits the rest."
        )
    if submission.postprocessing_job_id:
        print_err(f"Job {submission.postprocessing_job_id} will finalise the results.")
    if mode.wait and not submission.interrupted:
        return wait_and_show([*work.kept, *sent], cluster, mode.as_json) or code
    if mode.as_json:
        print_jobs_json(sent)
    return code
