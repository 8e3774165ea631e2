"""Reading job files, and their YAML format. docs/job-files.md describes both formats."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from llmb_run.config.jobfile.text import parse_text_jobs
from llmb_run.config.models import Count, Environment, Listed, Model, Name, validate
from llmb_run.config.request import JobRequest
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.sections import Section
from llmb_run.contract.text import read_text
from llmb_run.yamlfile import parse_yaml

# A `tasks` key outside a comment. Every YAML job file has one, and no text one does.
_TASKS_KEY = re.compile(r"""^(?:[^#\n]*[ {,])?["']?tasks["']? *:""", re.MULTILINE)


class Layer(Model):
    """The variables and parameters under `defaults:` or `overrides:`."""

    env: Environment = {}
    params: dict[str, Any] = {}


class _Settings(Model):
    dtypes: Annotated[list[Name], Listed, Field(min_length=1)] | None = None
    scales: Annotated[list[Count], Listed, Field(min_length=1)] | None = None
    repeats: Annotated[int, Field(ge=0)] = 1
    profile: bool = False
    add_profile: bool = False
    proxy: bool = False


class JobFileTask(_Settings):
    """One item under `tasks:`. It inherits what it does not set from its section."""

    misplaced: ClassVar = dict.fromkeys(("env", "params", "defaults"), "Use `overrides:` for it.")
    overrides: Layer = Field(default_factory=Layer)


class JobSection(_Settings):
    """Everything under one KEY_SIZE header."""

    misplaced: ClassVar = dict.fromkeys(("env", "params", "overrides"), "Use `defaults:` for it.")
    defaults: Layer = Field(default_factory=Layer)
    tasks: list[Any]


def read_job_file(path: Path, warn: Warn) -> tuple[list[JobRequest], list[str]]:
    """Return the requests that could be read, and the problems with the others."""
    text = read_text(path)
    # A pipe's name, such as /dev/stdin, does not show its format.
    if path.suffix.lower() in (".yaml", ".yml") or _TASKS_KEY.search(text):
        return _parse_yaml_jobs(text, path, warn)
    return parse_text_jobs(text, path)


def _parse_yaml_jobs(text: str, path: Path, warn: Warn) -> tuple[list[JobRequest], list[str]]:
    requests: list[JobRequest] = []
    problems: list[str] = []
    for header, line, data in parse_yaml(text, path, repeats_to_depth=1).entries:
        if not isinstance(data, Section) or not data.get("tasks"):
            problems.append(
                f"{path}:{line}: {header} has no tasks. List them under `tasks:`; "
                "`- {}` is a task that inherits everything."
            )
            continue
        try:
            section = validate(JobSection, data, path)
        except UserError as error:
            problems += error.problems
            continue
        for name in ("profile", "proxy"):
            if getattr(section, name):
                warn(f"{path}:{data.lines[name]}: {name} has no effect here. Set it in a task.")
        for index, task_data in enumerate(data["tasks"]):
            where = f"{path}:{data['tasks'].lines[index]}: "
            try:
                if not isinstance(task_data, Section):
                    raise UserError(f"{where}a task must be a mapping, or `{{}}`.")
                task = validate(JobFileTask, task_data, path)
                lines = {"target": line} | _lines(data, "defaults") | _lines(task_data, "overrides")
                where_is = {key: f"{path}:{number}: " for key, number in lines.items()}
                requests.append(_request(header, section, task, where, where_is))
            except UserError as error:
                problems += error.problems
    return requests, problems


def _lines(data: Section, layer_key: str) -> dict[str, int]:
    """Return the line of each key of a section or task, and of each of its parameters."""
    layer = data.get(layer_key)
    if isinstance(layer, Section) and isinstance(layer.get("params"), Section):
        return {**data.lines, **layer["params"].lines}
    return data.lines


def _request(
    header: str, section: JobSection, task: JobFileTask, where: str, where_is: dict[str, str]
) -> JobRequest:
    settings: dict[str, Any] = {"profile": task.profile, "proxy": task.proxy}
    for name in ("dtypes", "scales", "repeats", "add_profile"):
        source = task if name in task.model_fields_set else section
        settings[name] = getattr(source, name)
    for name in ("dtypes", "scales"):
        if settings[name] is None:
            raise UserError(f"{where}this task has no {name}. Give them here or under {header}.")
    if settings["profile"] and settings["add_profile"]:
        raise UserError(f"{where}profile and add_profile are both true. Keep one.")
    if settings["repeats"] == 0 and not settings["add_profile"]:
        raise UserError(
            f"{where_is['repeats']}repeats must be at least 1, unless add_profile is set."
        )
    # Only a task's lists are swept; a list among the defaults is one value.
    params = {name: [value] for name, value in section.defaults.params.items()}
    for name, value in task.overrides.params.items():
        params[name] = value if isinstance(value, list) else [value]
        if not params[name]:
            raise UserError(f"{where_is[name]}{name} is an empty list. Give it a value.")
    env = section.defaults.env | task.overrides.env
    return JobRequest(header, **settings, env=env, params=params, where=where, where_is=where_is)
