"""`llmb-run submit`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from llmb_run.api.planning import plan, remember_source
from llmb_run.cli import options
from llmb_run.cli.app import load_cluster
from llmb_run.cli.options import SubmitMode, with_option_groups
from llmb_run.cli.terminal.output import warn
from llmb_run.cli.views.plan import show_data_files, show_plan
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.paths import user_path
from llmb_run.planning.flags import Flags, parse_env, parse_env_sweeps, parse_params
from llmb_run.planning.job import Job
from llmb_run.planning.selection import Selection
from llmb_run.runs.tags import check_tag


@with_option_groups
def submit(
    workload: options.Workload = None,
    model_size: options.ModelSize = None,
    dtype: options.Dtype = None,
    scale: options.Scale = None,
    max_scale: options.MaxScale = None,
    min_scale: options.MinScale = False,
    exact_scales: options.ExactScales = False,
    file: Annotated[
        Path | None,
        Option("-f", "--file", metavar="FILE", help="Submit the jobs in a YAML or text job file."),
    ] = None,
    baseline: Annotated[
        Path | None,
        Option("--baseline", metavar="FILE", help="Rerun the jobs of this baseline."),
    ] = None,
    repeats: options.Repeats = 1,
    profile: options.Profile = False,
    proxy: Annotated[bool, Option("--proxy", help="Use the recipes' proxy scales.")] = False,
    force: options.Force = False,
    skip_invalid: Annotated[
        bool, Option("--skip-invalid", help="Skip invalid jobs, and submit the rest.")
    ] = False,
    params: options.Params = None,
    env: options.Env = None,
    sweep_env: options.SweepEnv = None,
    dump_env: Annotated[
        bool, Option("--dump-env", help="Make Megatron-Bridge recipes log their environment.")
    ] = False,
    mbridge_args: options.MbridgeArgs = None,
    *,
    placement: options.PlacementOptions,
    tag: options.NewTag = None,
    dry_run: options.DryRun = False,
    show_script: Annotated[
        bool, Option("--show-script", help="Print the job scripts without submitting them.")
    ] = False,
    test_only: Annotated[
        bool,
        Option("--test-only", help="Slurm: only ask when the jobs would start."),
    ] = False,
    wait: options.Wait = False,
    resume: options.Resume = False,
    as_json: options.AsJson = False,
) -> None:
    """Submit benchmark jobs.

    Select them by workload, size, dtype and scale, or from a job file or a baseline. Every job is
    checked before any is submitted.
    """
    cluster = load_cluster()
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
        placement=placement,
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


def dispatch(jobs: Sequence[Job], cluster: Cluster, mode: SubmitMode) -> None:
    """Do what the flags ask for. A plain dry run skips the slow import of the schedulers."""
    check_tag(mode.tag)
    show_data_files(jobs)
    if mode.dry_run and not (mode.show_script or mode.resume):
        show_plan(jobs, mode.heading, mode.as_json)
    else:
        from llmb_run.cli.views.submission import send_or_show

        send_or_show(jobs, cluster, mode)
