"""`llmb-run submit`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from llmb_run.api.planning import plan, remember_source
from llmb_run.cli import options
from llmb_run.cli.context import load_cluster
from llmb_run.cli.dispatch import dispatch
from llmb_run.cli.terminal.output import warn
from llmb_run.contract.paths import user_path
from llmb_run.planning.flags import (
    DEDICATED_FLAGS,
    Flags,
    parse_env,
    parse_env_sweeps,
    parse_params,
    parse_placement,
)
from llmb_run.planning.selection import Selection


def submit(
    workload: options.Workload = None,
    model_size: options.ModelSize = None,
    dtype: options.Dtype = None,
    scale: options.Scale = None,
    max_scale: options.MaxScale = None,
    min_scale: options.MinScale = False,
    exact_scales: Annotated[
        bool, Option("--exact-scales", help="Only scales that are listed.")
    ] = False,
    file: Annotated[
        Path | None, Option("-f", "--file", metavar="FILE", help="A job file, YAML or text.")
    ] = None,
    baseline: Annotated[
        Path | None,
        Option("--baseline", metavar="FILE", help="A baseline, whose jobs are to run again."),
    ] = None,
    repeats: options.Repeats = 1,
    profile: options.Profile = False,
    proxy: Annotated[bool, Option("--proxy", help="Use the recipes' proxy scales.")] = False,
    force: Annotated[
        bool, Option("--force", help="Allow an unlisted dtype or scale, or a risky job.")
    ] = False,
    skip_invalid: Annotated[
        bool, Option("--skip-invalid", help="Submit the valid jobs even if others are not.")
    ] = False,
    params: options.Params = None,
    env: options.Env = None,
    sweep_env: options.SweepEnv = None,
    dump_env: Annotated[
        bool, Option("--dump-env", help="Make Megatron-Bridge recipes log their environment.")
    ] = False,
    mbridge_args: Annotated[
        list[str] | None,
        Option("--mbridge-arg", metavar="ARG", help="One more argument for Megatron-Bridge."),
    ] = None,
    nodelist: options.Nodelist = None,
    exclude: options.Exclude = None,
    reservation: options.Reservation = None,
    segment: options.Segment = None,
    nice: options.Nice = None,
    slurm_args: options.SlurmArgs = None,
    tag: options.NewTag = None,
    dry_run: options.DryRun = False,
    show_script: Annotated[
        bool, Option("--show-script", help="Print the scripts and submit nothing.")
    ] = False,
    test_only: Annotated[
        bool,
        Option("--test-only", help="Slurm: ask when the jobs would start, and submit nothing."),
    ] = False,
    wait: options.Wait = False,
    resume: options.Resume = False,
    as_json: options.AsJson = False,
) -> None:
    """Submit one job, a list of them, a job file, a baseline's jobs, or all that fit."""
    cluster = load_cluster()
    slurm_values = (nodelist, exclude, reservation, segment, nice)
    slurm_flags = dict(zip(DEDICATED_FLAGS, slurm_values, strict=True))
    flags = Flags(
        repeats=repeats,
        profile=profile,
        proxy=proxy,
        exact_scales=exact_scales,
        force=force,
        skip_invalid=skip_invalid,
        env=parse_env(env or [], mbridge_args or []),
        env_sweeps=parse_env_sweeps(sweep_env or []),
        params=parse_params(params or []),
        placement=parse_placement(slurm_flags, slurm_args or []),
    ).with_exports_as_env()
    selection = replace(
        Selection.parse(workload, model_size, dtype, scale),
        max_scale=max_scale,
        min_scale=min_scale,
        file=user_path(file) if file else None,
        baseline=user_path(baseline) if baseline else None,
    )
    mode = options.SubmitMode(
        dry_run=dry_run,
        show_script=show_script,
        test_only=test_only,
        wait=wait,
        resume=resume,
        as_json=as_json,
        dump_env=dump_env,
        tag=tag,
    )
    if resume and selection.is_empty():
        from llmb_run.cli.views.submission import resume_last_batch  # it imports the schedulers

        resume_last_batch(cluster, flags, mode)
    else:
        jobs = plan(cluster, selection, flags, warn)
        if not (dry_run or show_script or test_only):
            remember_source(cluster, selection, warn)
        dispatch(jobs, cluster, mode)
