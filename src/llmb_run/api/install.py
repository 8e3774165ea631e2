"""The public names of `llmb_run.api`: an install, and what its methods return."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from pydantic import InstanceOf, PositiveInt
from typing_extensions import Unpack

from llmb_run.accept.attempt import Acceptor
from llmb_run.accept.model import Acceptance
from llmb_run.accept.page import renderer_for
from llmb_run.accept.request import AcceptFlags
from llmb_run.accept.running import AcceptanceProgress
from llmb_run.api.arguments import (
    AcceptOptions,
    Filters,
    Names,
    SlurmOptions,
    Value,
    filter_of,
    flags_of,
    public,
    selection_of,
    several,
)
from llmb_run.api.judging import judge
from llmb_run.api.outputs import write_history, write_report
from llmb_run.api.planning import plan, remember_source
from llmb_run.config.cluster.model import CONFIG_FILE, Cluster, find_config, read_cluster
from llmb_run.config.workload.catalog import Catalog
from llmb_run.contract.errors import LlmbError, SystemFailure, UserError, Warn
from llmb_run.contract.files import write_output_file
from llmb_run.contract.paths import output_path, user_path
from llmb_run.contract.records.measurement import Finding, Measurement
from llmb_run.contract.records.result import Result, StepBreakdown
from llmb_run.contract.sharing import writing_in
from llmb_run.gate.compare import DEFAULT_THRESHOLD, GateSettings
from llmb_run.gate.judge import evidence_of, report_of
from llmb_run.jobs import submitted as job_workflows
from llmb_run.jobs import tracking
from llmb_run.jobs.plan import LayoutChoice, PlannedJob
from llmb_run.jobs.resume import remaining_work
from llmb_run.jobs.submit import Listener, Work, submit
from llmb_run.jobs.submitted import SubmittedJob
from llmb_run.planning.job import Job
from llmb_run.planning.listing import WorkloadInfo, installed_workloads, named_workload
from llmb_run.planning.selection import Selection
from llmb_run.report.filters import parse_max_age
from llmb_run.report.model import (
    Comparison,
    Configuration,
    MetricVerdict,
    Report,
    Series,
    Statistic,
    Verdict,
)
from llmb_run.runs.run import Run
from llmb_run.storage.prune.sweep import (
    DEFAULT_AGE,
    PruneFilter,
    Pruning,
    delete_listed,
    find_prunable,
)
from llmb_run.tune.model import TunedCandidate, Tuning
from llmb_run.tune.request import Limits
from llmb_run.tune.tuner import Tuner, TuningProgress
from llmb_run.watch.history.load import history_of
from llmb_run.watch.history.model import History

__all__ = [
    "Acceptance",
    "Comparison",
    "Configuration",
    "Finding",
    "History",
    "Install",
    "LayoutChoice",
    "LlmbError",
    "Measurement",
    "MetricVerdict",
    "Plan",
    "PlannedJob",
    "Pruning",
    "Report",
    "Result",
    "Series",
    "Statistic",
    "StepBreakdown",
    "SubmitError",
    "SubmittedJob",
    "SystemFailure",
    "TunedCandidate",
    "Tuning",
    "UserError",
    "Verdict",
    "WaitTimeout",
    "WorkloadInfo",
    "open_install",
]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_JobRef = InstanceOf[SubmittedJob] | str | int


class SubmitError(SystemFailure):
    """Some jobs of a batch were not submitted. `jobs` holds those that are done or under way."""

    def __init__(self, *problems: str, jobs: Sequence[SubmittedJob] = ()) -> None:
        super().__init__(*problems)
        self.jobs = list(jobs)


class WaitTimeout(LlmbError):
    """Some jobs had not ended in the time given. They go on."""


@dataclass(frozen=True)
class Plan:
    """Jobs that have passed planning's checks, ready for `Install.submit`."""

    jobs: list[PlannedJob]
    _jobs: list[Job] = field(repr=False)
    _cluster: Cluster = field(repr=False)
    _selection: Selection = field(repr=False)


def _writes(
    method: Callable[Concatenate["Install", _P], _R],
) -> Callable[Concatenate["Install", _P], _R]:
    """Keep what a method stores open to the others who share the install."""

    @wraps(method)
    def call(install: "Install", /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        with writing_in(install.path):
            return method(install, *args, **kwargs)

    return call


@public
def open_install(path: str | Path | None = None, warn: Warn | None = None) -> "Install":
    """Open the install in a folder, or that of a config file.

    With no path, it is found as the commands find it. Warnings go to `warn`, or else to the
    logger `llmb_run`.
    """
    warn = warn or logging.getLogger("llmb_run").warning
    config = find_config() if path is None else user_path(path).absolute()
    if config.is_dir():
        config /= CONFIG_FILE
    return Install(read_cluster(config, warn), warn)


class Install:
    """An install: its config as it was when it was opened, and its runs as they are now."""

    def __init__(self, cluster: Cluster, warn: Warn) -> None:
        self.path = cluster.config.llmb_install
        self._cluster = cluster
        self._warn = warn

    @public
    def workloads(self) -> list[WorkloadInfo]:
        """The installed workloads, as `list` gives them."""
        return installed_workloads(Catalog(self._cluster, self._warn), self._warn)

    @public
    def workload(self, name: str) -> WorkloadInfo:
        """The workload KEY or KEY_SIZE with its parameters, as `list -w` gives it."""
        return named_workload(Catalog(self._cluster, self._warn), name)

    @public
    def plan(
        self,
        workload: Names = (),
        *,
        model_size: str | None = None,
        dtype: Names = (),
        scale: int | Sequence[int] = (),
        max_scale: PositiveInt | None = None,
        min_scale: bool = False,
        exact_scales: bool = False,
        file: str | Path | None = None,
        baseline: str | Path | None = None,
        repeats: PositiveInt = 1,
        profile: bool = False,
        proxy: bool = False,
        force: bool = False,
        skip_invalid: bool = False,
        params: Mapping[str, Value | Sequence[Value]] | None = None,
        env: Mapping[str, Value] | None = None,
        sweep_env: Mapping[str, Sequence[Value]] | None = None,
        slurm: SlurmOptions | None = None,
        mbridge_args: Sequence[str] = (),
    ) -> Plan:
        """Choose and check jobs, as `submit --dry-run` does. A list in `params` is swept."""
        selection = replace(
            selection_of(workload, model_size, dtype, scale),
            max_scale=max_scale,
            min_scale=min_scale,
            file=None if file is None else user_path(file),
            baseline=None if baseline is None else user_path(baseline),
        )
        flags = replace(
            flags_of(params, env, sweep_env, slurm, mbridge_args),
            repeats=repeats,
            profile=profile,
            proxy=proxy,
            exact_scales=exact_scales,
            force=force,
            skip_invalid=skip_invalid,
        )
        jobs = plan(self._cluster, selection, flags, self._warn)
        return Plan([PlannedJob.of(job) for job in jobs], jobs, self._cluster, selection)

    @public
    @_writes
    def submit(
        self, plan: InstanceOf[Plan], *, tag: str | None = None, resume: bool = False
    ) -> list[SubmittedJob]:
        """Submit a plan's jobs as one batch, and give them.

        With `resume`, only what the latest batch of these jobs lacks is sent, and its jobs that
        are done or under way are given too.
        """
        if plan._cluster != self._cluster:
            raise UserError("This plan was made with another config. Plan the jobs again.")
        remember_source(self._cluster, plan._selection, self._warn)
        work = Work.new(plan._jobs)
        if resume:
            work = remaining_work(plan._jobs, self._cluster, self._warn)
        submission = submit(work, self._cluster, self._warn, Listener(), tag)
        if submission.interrupted:
            raise KeyboardInterrupt
        jobs = [SubmittedJob.of(run) for run in (*work.kept, *submission.sent)]
        if submission.errors:
            problems = [problem for error in submission.errors for problem in error.problems]
            raise SubmitError(*problems, jobs=jobs)
        return jobs

    @public
    @_writes
    def wait(
        self, jobs: _JobRef | Sequence[_JobRef], *, timeout_s: float | None = None
    ) -> list[SubmittedJob]:
        """Wait until these jobs have ended, well or not, and give them as they are then."""
        runs = self._runs_of(jobs)
        if not tracking.wait(runs, self._cluster, self._warn, timeout_s=timeout_s):
            ids = ", ".join(str(run.record.job_id) for run in runs if not run.status.ended)
            raise WaitTimeout(f"After {timeout_s:g} s, these jobs have not ended: {ids}.")
        return [SubmittedJob.of(run) for run in runs]

    @public
    @_writes
    def cancel(self, jobs: _JobRef | Sequence[_JobRef]) -> None:
        """Cancel those of these jobs that have not ended. `wait` tells when they have."""
        list(job_workflows.cancel(self._runs_of(jobs), self._cluster, self._warn))

    @public
    @_writes
    def jobs(self, **filters: Unpack[Filters]) -> list[SubmittedJob]:
        """The install's jobs, the oldest first, with their present states."""
        chosen = filter_of(filters).with_acceptance()
        runs = chosen.apply(tracking.current_runs(self._cluster, self._warn))
        return [SubmittedJob.of(run) for run in runs]

    @public
    @_writes
    def report(self, output: str | Path | None = None, **filters: Unpack[Filters]) -> Report:
        """Summarise the runs by configuration, and write that to `output` if it is given."""
        evidence = evidence_of(self._cluster, filter_of(filters), self._warn)
        report = report_of(evidence)
        if output is not None:
            write_report(output, report, evidence, self._warn)
        return report

    @public
    @_writes
    def compare(
        self,
        baseline: InstanceOf[Report] | str | Path,
        *,
        threshold: float = DEFAULT_THRESHOLD,
        all_runs: bool = False,
        max_age: InstanceOf[timedelta] | str | None = None,
        output: str | Path | None = None,
        **filters: Unpack[Filters],
    ) -> Comparison:
        """Judge the latest runs against a report, or against a baseline's file or an archive.

        `output` gets what `report --baseline` would write.
        """
        rules = GateSettings(threshold, all_runs, parse_max_age(max_age))
        evidence = evidence_of(self._cluster, filter_of(filters), self._warn)
        against = baseline if isinstance(baseline, Report) else user_path(baseline)
        comparison = judge(evidence, against, rules, self._warn)
        if output is not None:
            verdicts = comparison.verdicts
            write_report(output, comparison.report, evidence, self._warn, verdicts, rules.max_age)
        return comparison

    @public
    @_writes
    def history(self, output: str | Path | None = None, **filters: Unpack[Filters]) -> History:
        """Follow each configuration and node over time, and write that to `output` if given."""
        history = history_of(self._cluster, filter_of(filters), self._warn)
        if output is not None:
            write_history(output, history)
        return history

    @public
    @_writes
    def prune(
        self,
        older_than: str = DEFAULT_AGE,
        *,
        kind: Names | None = None,
        all_users: bool = False,
        delete: bool = False,
        **filters: Unpack[Filters],
    ) -> Pruning:
        """List old checkpoints, models, traces and snapshots, and with `delete` free them."""
        kinds = None if kind is None else ",".join(map(str, several(kind)))
        choice = PruneFilter.parse(older_than, kinds, filter_of(filters), all_users)
        listed = find_prunable(self._cluster, choice, self._warn)
        return delete_listed(self._cluster, choice, listed, self._warn) if delete else listed

    @public
    @_writes
    def accept(
        self, *, output: str | Path | None = None, **options: Unpack[AcceptOptions]
    ) -> Acceptance:
        """Test the cluster as `accept` does, and give the verdict. Only a pass is true."""
        path = None if output is None else output_path(output)
        render_acceptance = renderer_for(path) if path else None
        overrides = {name: str(value) for name, value in options.pop("params", {}).items()}
        chosen = AcceptFlags(**options, overrides=overrides)  # type: ignore[misc]
        acceptance = Acceptor(self._cluster, chosen, self._warn).run(AcceptanceProgress())
        if path and render_acceptance:
            write_output_file(path, render_acceptance(acceptance))
        return acceptance

    @public
    @_writes
    def tune(
        self,
        workload: Names = (),
        *,
        model_size: str | None = None,
        dtype: Names = (),
        scale: int | None = None,
        params: Mapping[str, Value | Sequence[Value]] | None = None,
        env: Mapping[str, Value] | None = None,
        sweep_env: Mapping[str, Sequence[Value]] | None = None,
        slurm: SlurmOptions | None = None,
        budget: float | None = None,
        steps: PositiveInt | None = None,
        trial_time: str | None = None,
        dry_run: bool = False,
        resume: bool = False,
    ) -> Tuning:
        """Rank a job's candidate settings as `tune` does. `budget` is in device-hours."""
        selection = selection_of(workload, model_size, dtype, () if scale is None else scale)
        flags = flags_of(params, env, sweep_env, slurm)
        limits = Limits(budget, trial_time, steps)
        tuner = Tuner(self._cluster, selection, flags, limits, resume, self._warn)
        return tuner.plan() if dry_run else tuner.run(TuningProgress())

    def _runs_of(self, jobs: _JobRef | Sequence[_JobRef]) -> list[Run]:
        ids = [job.run_id if isinstance(job, SubmittedJob) else str(job) for job in several(jobs)]
        return job_workflows.named_runs(self._cluster, ids, self._warn)
