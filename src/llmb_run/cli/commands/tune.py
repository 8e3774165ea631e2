"""`llmb-run tune`."""

from typing import Annotated

import typer
from typer import Option

from llmb_run.cli import options
from llmb_run.cli.app import load_cluster
from llmb_run.cli.options import with_option_groups
from llmb_run.cli.terminal.documents import show
from llmb_run.cli.terminal.output import print_err, warn
from llmb_run.cli.terminal.progress import ProgressListener
from llmb_run.contract.errors import SystemFailure
from llmb_run.planning.flags import Flags, parse_env, parse_env_sweeps, parse_params
from llmb_run.planning.selection import Selection
from llmb_run.render.formats import Format, render
from llmb_run.runs.run import Run
from llmb_run.tune.document import TuningDocument, TuningPlanDocument
from llmb_run.tune.model import Tuning
from llmb_run.tune.request import Limits
from llmb_run.tune.trials import candidate_number
from llmb_run.tune.tuner import Tuner

_EXIT_CODES = {"failed": 2, "incomplete": 3}


@with_option_groups
def tune(
    workload: options.Workload = None,
    model_size: options.ModelSize = None,
    dtype: options.Dtype = None,
    scale: Annotated[str | None, Option("--scale", metavar="N", help="Use N devices.")] = None,
    params: options.Params = None,
    env: options.Env = None,
    sweep_env: options.SweepEnv = None,
    budget: Annotated[
        float | None,
        Option("--budget", metavar="HOURS", help="Spend at most this many device-hours."),
    ] = None,
    steps: Annotated[
        int | None,
        Option(
            "--steps", min=1, metavar="N", help="Time N steps in each trial. Default: up to 10."
        ),
    ] = None,
    trial_time: Annotated[
        str | None,
        Option(
            "--trial-time",
            metavar="TIME",
            help="Limit each trial to this long. Default: up to 30m.",
        ),
    ] = None,
    *,
    placement: options.PlacementOptions,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only show the candidates and the budget.")
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Continue the last tuning, or show its ranking again.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Find the fastest settings for a job.

    Runs short trials of swept values or parallel layouts, and ranks them.
    """
    flags = Flags(
        env=parse_env(env or []),
        env_sweeps=parse_env_sweeps(sweep_env or []),
        params=parse_params(params or []),
        placement=placement,
    )
    selection = Selection.parse(workload, model_size, dtype, scale)
    tuner = Tuner(load_cluster(), selection, flags, Limits(budget, trial_time, steps), resume, warn)
    form: Format = "json" if as_json else "table"
    if dry_run:
        show(TuningPlanDocument(tuner.plan()), form)
        print_err("Dry run: nothing was submitted.")
        return

    progress = _TuningView()
    try:
        tuning = tuner.run(progress)
    except (KeyboardInterrupt, SystemFailure):
        if progress.has_begun:
            print_err("\nContinue with `llmb-run tune --resume`.")
        raise
    show(TuningDocument(tuning), form)
    raise typer.Exit(_EXIT_CODES.get(tuning.verdict, 0))


class _TuningView(ProgressListener[Tuning]):
    """Prints the plan and each trial on stderr."""

    has_begun = False

    def began(self, plan: Tuning) -> None:
        self.has_begun = True
        print_err(render(TuningPlanDocument(plan), "table"))

    def submitted(self, run: Run) -> None:
        print_err(f"Submitted job {run.record.job_id}: a trial of #{candidate_number(run)}")
