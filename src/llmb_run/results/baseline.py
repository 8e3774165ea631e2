"""Reading a baseline: a report's JSON, perhaps edited, or reference values written by hand."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from llmb_run.config.cluster import Positive
from llmb_run.config.models import Count, Model, Name, validate
from llmb_run.config.yamlfile import Section, read_yaml
from llmb_run.contract.errors import UserError
from llmb_run.contract.text import open_text
from llmb_run.results.report import BUS, RATES, SCHEMA_VERSION

JUDGED = (*RATES, "step_time_s", BUS)


class Figure(Model):
    open_ended = True
    mean: Positive
    stdev: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    n: Count = 1


def _as_figure(value: Any) -> Any:
    return value if isinstance(value, dict | None) else {"mean": value}


Value = Annotated[Figure | None, BeforeValidator(_as_figure)]


class Reference(Model):
    """What is left out of a hand-written one is not checked."""

    open_ended = True
    workload: str
    model_size: Name
    dtype: Name
    scale: Count
    gpu_type: str | None = None
    proxy: bool = False
    params: dict[str, Any] = {}
    overrides: dict[str, Any] = {}
    env: dict[str, str] = {}
    stand_ins: list[str] | None = None
    flops_convention: str | None = None
    tokens_per_s: Value = None
    tflops_per_device: Value = None
    samples_per_s: Value = None
    step_time_s: Value = None
    busbw_gb_per_s: Value = None
    step_spread: float | None = None
    timed_steps: int = 0
    device: str | None = None
    versions: dict[str, str] = {}
    environment: dict[str, str] = {}
    run_ids: list[str] = []


class Baseline(Model):
    open_ended = True
    schema_version: int = SCHEMA_VERSION
    configurations: Annotated[list[Reference], Field(min_length=1)]
    invalid: list[dict[str, Any]] = []


def read_baseline(path: Path) -> Baseline:
    with open_text(path, errors="replace") as file:
        try:
            data = json.load(file)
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
        raise _with_lines(path, error) from None
    for number, reference in enumerate(baseline.configurations, 1):
        if not any(getattr(reference, name) for name in JUDGED):
            raise UserError(
                f"{path}: configuration {number} has no value. Give it one of {', '.join(JUDGED)}."
            )
    return baseline


def _with_lines(path: Path, error: UserError) -> UserError:
    """JSON is also YAML, whose reader knows the lines."""
    try:
        lined: Section = read_yaml(path)
    except UserError:
        lined = Section()
    try:
        if lined:
            validate(Baseline, lined, path)
    except UserError as located:
        return located
    return UserError(*(f"{path}: {problem}" for problem in error.problems))
