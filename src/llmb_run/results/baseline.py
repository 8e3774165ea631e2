"""Reading a baseline: a report's JSON, perhaps edited, or reference values written by hand."""

import json
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from llmb_run.config.cluster import Positive
from llmb_run.config.models import Count, Lower, Model, Name, validate
from llmb_run.contract.errors import UserError
from llmb_run.contract.files import plain
from llmb_run.contract.text import open_text
from llmb_run.results.model import SCHEMA_VERSION, THROUGHPUT, Identity, Metric, Report
from llmb_run.yamlfile import parse_yaml

_JUDGED: tuple[Metric, ...] = (*THROUGHPUT, "busbw_gb_per_s")


class Figure(Model):
    """A reference value, and the spread of the runs behind it if that is known."""

    open_ended = True
    mean: Annotated[float, Field(allow_inf_nan=False)]
    stdev: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    n: Count = 1


class _Rate(Figure):
    mean: Positive


class MeasurementReference(Figure):
    """The reference for every measurement that has this name and at least these labels."""

    name: str
    labels: dict[str, str | int] = {}
    unit: str | None = None
    better: Annotated[Literal["higher", "lower"], Lower] | None = None
    judged: bool = True
    in_latest_run: bool = True


def _number_as_mean(value: object) -> object:
    return value if isinstance(value, dict | None) else {"mean": value}


_OptionalRate = Annotated[_Rate | None, BeforeValidator(_number_as_mean)]


class Reference(Model):
    """One configuration of a baseline. What a hand-written one leaves out is not checked."""

    open_ended = True
    workload: str
    model_size: Name
    dtype: Name
    scale: Count
    gpu_type: str | None = None
    proxy: bool = False
    params: dict[str, object] = {}
    overrides: dict[str, object] = {}
    env: dict[str, str] = {}
    resources: dict[str, object] | None = None
    stand_ins: list[str] | None = None
    flops_convention: str | None = None
    tokens_per_s: _OptionalRate = None
    tflops_per_device: _OptionalRate = None
    samples_per_s: _OptionalRate = None
    step_time_s: _OptionalRate = None
    busbw_gb_per_s: _OptionalRate = None
    measurements: list[MeasurementReference] = []
    step_spread: float | None = None
    timed_steps: int = 0
    device: str | None = None
    versions: dict[str, str] = {}
    environment: dict[str, str] = {}
    run_ids: list[str] = []
    nodes: list[str] = []

    @property
    def identity(self) -> Identity:
        return self.workload, self.model_size, self.dtype, self.scale

    @property
    def is_hand_written(self) -> bool:
        return not self.run_ids

    @property
    def has_throughput(self) -> bool:
        return any(self.figure(metric) for metric in _JUDGED)

    def figure(self, metric: Metric) -> Figure | None:
        return getattr(self, metric, None)


class _InvalidRun(Model):
    open_ended = True
    run_id: str = ""
    job_id: str | None = None


class Baseline(Model):
    """What `compare` holds runs against."""

    open_ended = True
    schema_version: int = SCHEMA_VERSION
    configurations: Annotated[list[Reference], Field(min_length=1)]
    invalid: list[_InvalidRun] = []

    @cached_property
    def _job_ids(self) -> dict[str, str | None]:
        """By run. None where any will do, since only a run that failed can be resumed."""
        valid = (run_id for reference in self.configurations for run_id in reference.run_ids)
        return dict.fromkeys(valid) | {run.run_id: run.job_id for run in self.invalid}

    def includes(self, run_id: str, job_id: str | None) -> bool:
        """Whether it was made from this run. One that has been resumed since is newer than it."""
        return run_id in self._job_ids and self._job_ids[run_id] in (None, job_id)


def baseline_of(report: Report, source: str) -> Baseline:
    """A report as a baseline. `source` names it in an error."""
    if not report.configurations:
        raise UserError(f"{source} holds no valid run, so it cannot be a baseline.")
    return validate(Baseline, plain(report), None)


def read_baseline(path: Path) -> Baseline:
    """Read a baseline's JSON. An error names the line."""
    with open_text(path, errors="replace") as file:
        text = file.read()
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path}:{getattr(error, 'lineno', 1)}: not valid JSON. Make a baseline with "
            "`llmb-run report --format json --output FILE`."
        ) from None
    if not isinstance(data, dict):
        raise UserError(f'{path}:1: expected an object such as {{"configurations": [...]}}.')
    if isinstance(data.get("schema_version"), int) and data["schema_version"] > SCHEMA_VERSION:
        raise UserError(f"{path} was written by a later llmb-run. Upgrade to read it.")
    try:
        baseline = validate(Baseline, data, path)
    except UserError as error:
        raise _with_lines(text, path, error) from None
    for number, reference in enumerate(baseline.configurations, 1):
        if reference.is_hand_written and not (reference.has_throughput or reference.measurements):
            raise UserError(
                f"{path}: configuration {number} has no value. Give it `measurements`, or one of "
                f"{', '.join(_JUDGED)}."
            )
    return baseline


def _with_lines(text: str, path: Path, error: UserError) -> UserError:
    """JSON is also YAML, whose reader knows the lines."""
    without_lines = UserError(*(f"{path}: {problem}" for problem in error.problems))
    try:
        with_lines = parse_yaml(text, path)
    except UserError:
        return without_lines
    try:
        validate(Baseline, with_lines, path)
    except UserError as located:
        return located
    return without_lines
