"""Job files in YAML. docs/job-files.md describes both formats."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from llmb_run.config.jobfile_text import read_text_jobs
from llmb_run.config.models import Count, Environment, Listed, Model, Name, Warn, validate
from llmb_run.config.request import JobRequest
from llmb_run.config.yamlfile import Section, read_yaml
from llmb_run.contract.errors import UserError


class Layer(Model):
    env: Environment = {}
    params: dict[str, Any] = {}


class _Settings(Model):
    dtypes: Annotated[list[Name], Listed, Field(min_length=1)] | None = None
    scales: Annotated[list[Count], Listed, Field(min_length=1)] | None = None
    repeats: Annotated[int, Field(ge=0)] = 1
    profile: bool = False
    add_profile: bool = False
    proxy: bool = False


class Task(_Settings):
    misplaced: ClassVar = dict.fromkeys(("env", "params", "defaults"), "Use `overrides:` for it.")
    overrides: Layer = Field(default_factory=Layer)


class JobSection(_Settings):
    misplaced: ClassVar = dict.fromkeys(("env", "params", "overrides"), "Use `defaults:` for it.")
    defaults: Layer = Field(default_factory=Layer)
    tasks: list[Any]


def read_job_file(path: Path, warn: Warn) -> tuple[list[JobRequest], list[str]]:
    """The entries that could be read, and what is wrong with the others."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return read_text_jobs(path)
    entries, problems = [], list[str]()
    for header, line, data in read_yaml(path, repeats_to_depth=1).entries:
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
        for index, task in enumerate(data["tasks"]):
            task_line = data["tasks"].lines[index]
            try:
                if not isinstance(task, Section):
                    raise UserError(f"{path}:{task_line}: a task must be a mapping, or `{{}}`.")
                where_is = {"target": f"{path}:{line}: ", **dict(_places(path, data, task))}
                own = validate(Task, task, path)
                entries.append(_entry(header, section, own, f"{path}:{task_line}: ", where_is))
            except UserError as error:
                problems += error.problems
    return entries, problems


def _places(path: Path, section: Section, task: Section) -> Iterator[tuple[str, str]]:
    for level, layer in ((section, "defaults"), (task, "overrides")):
        params = level[layer].get("params") if isinstance(level.get(layer), dict) else None
        for key, line in (level.lines | getattr(params, "lines", {})).items():
            yield key, f"{path}:{line}: "


def _entry(
    header: str, section: JobSection, task: Task, where: str, where_is: dict[str, str]
) -> JobRequest:
    settings: dict[str, Any] = {
        name: getattr(task if name in task.model_fields_set else section, name)
        for name in ("dtypes", "scales", "repeats", "add_profile")
    } | {"profile": task.profile, "proxy": task.proxy}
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
