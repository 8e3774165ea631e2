"""The public names of `llmb_run.api`: an install, and what its methods return."""

import logging
import math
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
from llmb_run.accept.output.document import FILE_FORMATS as ACCEPTANCE_FORMATS
from llmb_run.accept.output.document import AcceptanceDocument
from llmb_run.accept.request import AcceptFlags
from llmb_run.api.arguments import (
    AcceptOptions,
    Filters,
    JobOptions,
    Names,
    SlurmOptions,
    Value,
    filter_of,
    flags_of,
    public,
    request_of,
    selection_of,
    several,
)
from llmb_run.api.clusters import SideBySide, side_by_side
from llmb_run.api.planning import jobs_to_estimate, plan, remember_source
from llmb_run.api.reporting import FILE_FORMATS as REPORT_FORMATS
from llmb_run.api.reporting import Reporting
from llmb_run.config.cluster.model import CONFIG_FILE, Cluster, find_config, read_cluster
from llmb_run.config.workload.catalog import Catalog
from llmb_run.contract.errors import LlmbError, SystemFailure, UserError, Warn
from llmb_run.contract.files import write_output_file
from llmb_run.contract.paths import output_path, user_path
from llmb_run.contract.records.measurement import Finding, Measurement
from llmb_run.contract.records.result import Result, StepBreakdown
from llmb_run.contract.sharing import writing_in
from llmb_run.estimate.build import estimates_of
from llmb_run.estimate.model import TrainingEstimate
from llmb_run.estimate.request import DEFAULT_FAILURE_RATE, Goal
from llmb_run.gate.compare import DEFAULT_THRESHOLD, GateSettings
from llmb_run.jobs import submitted as job_workflows
from llmb_run.jobs import tracking
from llmb_run.jobs.plan import LayoutChoice, PlannedJob
from llmb_run.jobs.resume import remaining_work
from llmb_run.jobs.run_batch import BatchRunner, Listener, Work
from llmb_run.jobs.submitted import SubmittedJob
from llmb_run.planning.job import Job
from llmb_run.planning.listing import WorkloadInfo, installed_workloads, named_workload
from llmb_run.planning.selection import Selection
from llmb_run.render.document import Document
from llmb_run.render.formats import Format, format_of, render
from llmb_run.report.model import (
    Comparison,
    Configuration,
    MetricVerdict,
    Report,
    Series,
    Statistic,
    Verdict,
)
from llmb_run.report.selection import RunSelection
from llmb_run.runs.run import Run
from llmb_run.storage.bundle import bundle_path, make_bundle
from llmb_run.storage.prune.sweep import (
    DEFAULT_AGE,
    PruneFilter,
    Pruning,
    delete_listed,
    find_prunable,
)
from llmb_run.tune.model import TunedCandidate, Tuning
from llmb_run.tune.request import Limits
from llmb_run.tune.tuner import Tuner
from llmb_run.watch.history.build import history_of
from llmb_run.watch.history.documents.document import FILE_FORMATS as HISTORY_FORMATS
from llmb_run.watch.history.documents.document import HistoryDocument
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
    "SideBySide",
    "Statistic",
    "StepBreakdown",
    "SubmitError",
    "SubmittedJob",
    "SystemFailure",
    "TrainingEstimate",
    "TunedCandidate",
    "Tuning",
    "UserError",
    "Verdict",
    "WaitTimeout",
    "WorkloadInfo",
    "open_install",
    "side_by_side",
]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_JobRef = InstanceOf[SubmittedJob] | str | int


class SubmitError(SystemFailure):
    """Some jobs of a batch were not submitted. `jobs` lists those that were."""

    def __init__(self, *problems: str, jobs: Sequence[SubmittedJob] = ()) -> None:
        super().__init__(*problems)
        self.jobs = list(jobs)


class WaitTimeout(LlmbError):
    """Some jobs had not ended before the timeout. They keep running."""


@dataclass(frozen=True)
class Plan:
    """Jobs that have been planned and checked, ready for `Install.submit`."""

    jobs: list[PlannedJob]
    _jobs: list[Job] = field(repr=False)
    _cluster: Cluster = field(repr=False)
    _selection: Selection = field(repr=False)


def _writes(
    method: Callable[Concatenate["Install", _P], _R],
) -> Callable[Concatenate["Install", _P], _R]:
    """Make the files that a method writes accessible to a shared install's group."""

    @wraps(method)
    def call(install: "Install", /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        with writing_in(install.path):
            return method(install, *args, **kwargs)

    return call


def _file(output: str | Path, formats: Sequence[Format]) -> tuple[Path, Format]:
    """Check that a file can be written, and return its path and its ending's format."""
    path = output_path(output)
    return path, format_of(path, formats)


def _write(document: Document, path: Path, form: Format) -> None:
    write_output_file(path, render(document, form))


@public
def open_install(path: str | Path | None = None, warn: Warn | None = None) -> "Install":
    """Open an install, given its folder or its config file.

    With no path, look where the commands look. Warnings go to `warn`, or else to the
    logger `llmb_run`.
    """
    warn = warn or logging.getLogger("llmb_run").warning
    config = find_config() if path is None else user_path(path).absolute()
    if config.is_dir():
        config /= CONFIG_FILE
    return Install(read_cluster(config, warn), warn)


class Install:
    """An install. Its config is read once, and its runs are read on every call."""

    def __init__(self, cluster: Cluster, warn: Warn) -> None:
        self.path = cluster.config.llmb_install
        self._cluster = cluster
        self._warn = warn

    @public
    def workloads(self) -> list[WorkloadInfo]:
        """Return the installed workloads, like `list`."""
        return installed_workloads(Catalog(self._cluster, self._warn), self._warn)

    @public
    def workload(self, name: str) -> WorkloadInfo:
        """Return the workload KEY or KEY_SIZE with its parameters, like `list -w`."""
        return named_workload(Catalog(self._cluster, self._warn), name)

    @public
    def plan(
        self,
        workload: Names = (),
        *,
        baseline: str | Path | None = None,
        repeats: PositiveInt = 1,
        profile: bool = False,
        proxy: bool = False,
        **options: Unpack[JobOptions],
    ) -> Plan:
        """Select and check jobs, like `submit --dry-run`. A list in `params` is swept."""
        selection, flags = request_of(workload, options)
        selection = replace(selection, baseline=None if baseline is None else user_path(baseline))
        flags = replace(flags, repeats=repeats, profile=profile, proxy=proxy)
        jobs = plan(self._cluster, selection, flags, self._warn)
        return Plan([PlannedJob.of(job) for job in jobs], jobs, self._cluster, selection)

    @public
    @_writes
    def submit(
        self, plan: InstanceOf[Plan], *, tag: str | None = None, resume: bool = False
    ) -> list[SubmittedJob]:
        """Submit a plan's jobs as one batch, and return them.

        With `resume`, submit only the missing or failed jobs of their latest batch. The result
        then also includes the batch's finished, running and queued jobs.
        """
        if plan._cluster != self._cluster:
            raise UserError("This plan was made with another config. Plan the jobs again.")
        remember_source(self._cluster, plan._selection, self._warn)
        work = Work.new(plan._jobs)
        if resume:
            work = remaining_work(plan._jobs, self._cluster, self._warn)
        submission = BatchRunner(self._cluster, self._warn).submit(work, tag)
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
        """Wait until these jobs have succeeded or failed, and return their final states."""
        runs = self._runs_of(jobs)
        limit_s = math.inf if timeout_s is None else timeout_s
        if not BatchRunner(self._cluster, self._warn).wait(runs, limit_s):
            ids = ", ".join(str(run.record.job_id) for run in runs if not run.status.ended)
            raise WaitTimeout(f"After {timeout_s:g} s, these jobs have not ended: {ids}.")
        return [SubmittedJob.of(run) for run in runs]

    @public
    @_writes
    def cancel(self, jobs: _JobRef | Sequence[_JobRef]) -> None:
        """Cancel any of these jobs that have not ended. Use `wait` to know when they stop."""
        list(job_workflows.cancel(self._runs_of(jobs), self._cluster, self._warn))

    @public
    @_writes
    def jobs(self, **filters: Unpack[Filters]) -> list[SubmittedJob]:
        """Return the install's jobs, oldest first, with their current states."""
        chosen = filter_of(filters).with_acceptance()
        runs = chosen.apply(tracking.current_runs(self._cluster, self._warn))
        return [SubmittedJob.of(run) for run in runs]

    @public
    @_writes
    def report(self, output: str | Path | None = None, **filters: Unpack[Filters]) -> Report:
        """Summarise the runs by configuration, and write the report to `output` if given."""
        reporting = self._reporting(filters, GateSettings())
        if output is not None:
            reporting.write(*_file(output, REPORT_FORMATS))
        return reporting.report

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
        """Compare the latest runs with a baseline: a `Report`, a file, or "published".

        If `output` is given, also write what `report --baseline` would.
        """
        settings = GateSettings.parse(threshold, all_runs, max_age)
        reporting = self._reporting(filters, settings)
        comparison = reporting.compare(baseline)
        if output is not None:
            reporting.write(*_file(output, REPORT_FORMATS))
        return comparison

    @public
    @_writes
    def history(self, output: str | Path | None = None, **filters: Unpack[Filters]) -> History:
        """Return each configuration's and node's trends, and write them to `output` if given."""
        history = history_of(self._cluster, filter_of(filters), self._warn)
        if output is not None:
            document = HistoryDocument(history, self._cluster.config.scheduler)
            _write(document, *_file(output, HISTORY_FORMATS))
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
        """List old checkpoints, models, traces and snapshots, and with `delete` delete them."""
        kinds = None if kind is None else ",".join(map(str, several(kind)))
        choice = PruneFilter.parse(older_than, kinds, filter_of(filters), all_users)
        listed = find_prunable(self._cluster, choice, self._warn)
        return delete_listed(self._cluster, choice, listed, self._warn) if delete else listed

    @public
    @_writes
    def accept(
        self,
        *,
        output: str | Path | None = None,
        bundle: str | Path | None = None,
        **options: Unpack[AcceptOptions],
    ) -> Acceptance:
        """Test the cluster, like `accept`. The result is true only for a pass."""
        file = None if output is None else _file(output, ACCEPTANCE_FORMATS)
        overrides = {name: str(value) for name, value in options.pop("params", {}).items()}
        target = None if bundle is None else bundle_path(bundle)
        options["paths"] = tuple(map(str, options.get("paths", ())))
        if "baseline" in options:
            options["baseline"] = str(options["baseline"])
        chosen = AcceptFlags(**options, overrides=overrides, is_packing=bool(target))  # type: ignore[misc, arg-type]
        acceptor = Acceptor(self._cluster, chosen, self._warn)
        acceptance = acceptor.run(Listener())
        if target and acceptor.dossier:
            make_bundle(self._cluster, acceptor.dossier, acceptance, target, self._warn)
        if file:
            _write(AcceptanceDocument(acceptance), *file)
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
        """Rank a job's candidate settings, like `tune`. `budget` is in device-hours."""
        selection = selection_of(workload, model_size, dtype, () if scale is None else scale)
        flags = flags_of(params, env, sweep_env, slurm)
        limits = Limits(budget, trial_time, steps)
        tuner = Tuner(self._cluster, selection, flags, limits, resume, self._warn)
        return tuner.plan() if dry_run else tuner.run(Listener())

    @public
    @_writes
    def estimate(
        self,
        workload: Names = (),
        *,
        tokens: int | float | str,
        price: float | None = None,
        failure_rate: float = DEFAULT_FAILURE_RATE,
        seq_len: PositiveInt | None = None,
        **options: Unpack[JobOptions],
    ) -> list[TrainingEstimate]:
        """Return the time and cost of training each selected job on `tokens`, like `estimate`."""
        goal = Goal.parse(tokens, price, failure_rate, seq_len)
        jobs = jobs_to_estimate(self._cluster, *request_of(workload, options), self._warn)
        return estimates_of(self._cluster, jobs, goal, self._warn)

    def _reporting(self, filters: Filters, settings: GateSettings) -> Reporting:
        selection = RunSelection.of_install(self._cluster, filter_of(filters), self._warn)
        return Reporting(selection, settings, self._warn)

    def _runs_of(self, jobs: _JobRef | Sequence[_JobRef]) -> list[Run]:
        ids = [job.run_id if isinstance(job, SubmittedJob) else str(job) for job in several(jobs)]
        return job_workflows.named_runs(self._cluster, ids, self._warn)
