"""`llmb-run estimate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from llmb_run.api.planning import jobs_to_estimate
from llmb_run.cli import options
from llmb_run.cli.app import load_cluster
from llmb_run.cli.options import with_option_groups
from llmb_run.cli.terminal.documents import show
from llmb_run.cli.terminal.output import warn
from llmb_run.contract.paths import user_path
from llmb_run.estimate.build import estimates_of
from llmb_run.estimate.document import EstimateDocument
from llmb_run.estimate.request import DEFAULT_FAILURE_RATE, Goal
from llmb_run.planning.flags import Flags, parse_env, parse_env_sweeps, parse_params
from llmb_run.planning.selection import Selection


@with_option_groups
def estimate(
    tokens: Annotated[
        str,
        Option("--tokens", metavar="COUNT", help="Train on this many tokens, such as 1T or 300B."),
    ],
    price: Annotated[
        float | None, Option("--price", metavar="PRICE", help="Use this price for one device-hour.")
    ] = None,
    failure_rate: Annotated[
        float,
        Option(
            "--failure-rate", metavar="RATE", help="Assume this many failures per node and day."
        ),
    ] = DEFAULT_FAILURE_RATE,
    workload: options.Workload = None,
    model_size: options.ModelSize = None,
    dtype: options.Dtype = None,
    scale: options.Scale = None,
    max_scale: options.MaxScale = None,
    min_scale: options.MinScale = False,
    exact_scales: options.ExactScales = False,
    file: Annotated[
        Path | None,
        Option("-f", "--file", metavar="FILE", help="Estimate the jobs in a job file."),
    ] = None,
    force: options.Force = False,
    skip_invalid: Annotated[
        bool, Option("--skip-invalid", help="Skip invalid jobs, and estimate the rest.")
    ] = False,
    params: options.Params = None,
    env: options.Env = None,
    sweep_env: options.SweepEnv = None,
    mbridge_args: options.MbridgeArgs = None,
    seq_len: Annotated[
        int | None,
        Option("--seq-len", min=1, metavar="N", help="Give an outside recipe's sequence length."),
    ] = None,
    *,
    placement: options.PlacementOptions,
    as_json: options.AsJson = False,
) -> None:
    """Estimate the time and cost of a training run.

    Uses this install's runs where it has them, and a model otherwise. Submits nothing.
    """
    goal = Goal.parse(tokens, price, failure_rate, seq_len)
    cluster = load_cluster()
    flags = Flags(
        exact_scales=exact_scales,
        force=force,
        skip_invalid=skip_invalid,
        env=parse_env(env or [], mbridge_args or []),
        env_sweeps=parse_env_sweeps(sweep_env or []),
        params=parse_params(params or []),
        placement=placement,
    )
    selection = replace(
        Selection.parse(workload, model_size, dtype, scale),
        max_scale=max_scale,
        min_scale=min_scale,
        file=user_path(file) if file else None,
    )
    estimates = estimates_of(cluster, jobs_to_estimate(cluster, selection, flags, warn), goal, warn)
    show(EstimateDocument(estimates), "json" if as_json else "table")
