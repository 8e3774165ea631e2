"""`llmb-run tune`."""

from typing import Annotated

import typer
from typer import Option

from llmb_run.cli import options
from llmb_run.cli.context import load_cluster
from llmb_run.cli.terminal.output import print_err, print_json, print_out, warn
from llmb_run.cli.views.tuning import TuningView, outcome_text, plan_text
from llmb_run.contract.errors import SystemFailure
from llmb_run.planning.flags import (
    DEDICATED_FLAGS,
    Flags,
    parse_env,
    parse_env_sweeps,
    parse_params,
    parse_placement,
)
from llmb_run.planning.selection import Selection
from llmb_run.tune.request import Limits
from llmb_run.tune.tuner import Tuner

_EXIT_CODES = {"failed": 2, "incomplete": 3}


def tune(
    workload: options.Workload = None,
    model_size: options.ModelSize = None,
    dtype: options.Dtype = None,
    scale: Annotated[
        str | None, Option("--scale", metavar="N", help="The number of devices.")
    ] = None,
    params: options.Params = None,
    env: options.Env = None,
    sweep_env: options.SweepEnv = None,
    budget: Annotated[
        float | None,
        Option("--budget", metavar="HOURS", help="The device-hours that the trials may take."),
    ] = None,
    steps: Annotated[
        int | None,
        Option("--steps", min=1, metavar="N", help="Timed steps in a trial. Default: up to 10."),
    ] = None,
    trial_time: Annotated[
        str | None,
        Option("--trial-time", metavar="TIME", help="A trial's time limit. Default: up to 30m."),
    ] = None,
    nodelist: options.Nodelist = None,
    exclude: options.Exclude = None,
    reservation: options.Reservation = None,
    segment: options.Segment = None,
    nice: options.Nice = None,
    slurm_args: options.SlurmArgs = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the candidates and the budget, and submit nothing.")
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the last tuning, or show its ranking again.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Find a job's fastest settings: try sweeps or layouts briefly, and rank them."""
    slurm_values = (nodelist, exclude, reservation, segment, nice)
    slurm_flags = dict(zip(DEDICATED_FLAGS, slurm_values, strict=True))
    flags = Flags(
        env=parse_env(env or []),
        env_sweeps=parse_env_sweeps(sweep_env or []),
        params=parse_params(params or []),
        placement=parse_placement(slurm_flags, slurm_args or []),
    )
    selection = Selection.parse(workload, model_size, dtype, scale)
    tuner = Tuner(load_cluster(), selection, flags, Limits(budget, trial_time, steps), resume, warn)
    if dry_run:
        plan = tuner.plan()
        if as_json:
            print_json(plan)
        else:
            print_out(plan_text(plan))
        print_err("Dry run: nothing was submitted.")
        return

    progress = TuningView()
    try:
        tuning = tuner.run(progress)
    except (KeyboardInterrupt, SystemFailure):
        if progress.has_begun:
            print_err("\n`llmb-run tune --resume` takes up from here.")
        raise
    if as_json:
        print_json(tuning)
    else:
        print_out(outcome_text(tuning))
    raise typer.Exit(_EXIT_CODES.get(tuning.verdict, 0))
