"""Reading job files, in YAML or plain text. docs/job-files.md describes both formats."""

import ast
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from llmb_run.config.models import Count, Environment, Listed, Model, Name, validate
from llmb_run.config.request import MAX_JOBS, JobRequest
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.sections import Section
from llmb_run.contract.text import read_text
from llmb_run.yamlfile import parse_yaml

# A `tasks` key outside a comment. Every YAML job file has one, and no text one does.
_TASKS_KEY = re.compile(r"""^(?:[^#\n]*[ {,])?["']?tasks["']? *:""", re.MULTILINE)
_MAX_LINE = 10_000
_HEADER = re.compile(r"([\w.+-]+)\s*:")
_YAML_LINE = re.compile(r"- |[\w.+-]+\s*:\s")
_FORM = "Write it as ('fp8', [64, 128], 2), with True as a fourth field to profile."
_STRAIGHT_QUOTES = str.maketrans("‘’“”\xa0", "''\"\" ")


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
    return _parse_text_jobs(text, path)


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


def _parse_text_jobs(text: str, path: Path) -> tuple[list[JobRequest], list[str]]:
    """Return the requests that could be read, and the problems with the other lines."""
    requests: list[JobRequest] = []
    problems: list[str] = []
    header = None
    header_at = ""
    # The headers that have no job line yet, by location.
    unused: dict[str, str] = {}
    for number, written in enumerate(text.split("\n"), 1):
        line = written.partition("#")[0].translate(_STRAIGHT_QUOTES).strip()
        if not line:
            continue
        where = f"{path}:{number}: "
        if len(requests) + len(problems) + len(unused) > MAX_JOBS:
            raise UserError(f"{where}more than {MAX_JOBS:,} jobs in one call. Split the file.")
        if match := _HEADER.fullmatch(line):
            header = match[1]
            header_at = where
            unused[where] = header
        elif header is None:
            problems.append(f"{where}expected a header such as `pretrain_llama3.1_8b:` first.")
        else:
            unused.pop(header_at, None)
            try:
                requests.append(
                    JobRequest(header, *_fields(line), where=where, where_is={"target": header_at})
                )
            except ValueError as error:
                problem = f"{where}{error}. {_FORM}"
                if _YAML_LINE.match(line):
                    problem += " If the file is YAML, give each header its `tasks:`."
                problems.append(problem)
    problems += [
        f"{where}{name} has no job line. Add one, or remove the header."
        for where, name in unused.items()
    ]
    if not requests and not problems:
        raise UserError(f"{path}:1: the file is empty. Start with a header such as `KEY_SIZE:`.")
    return requests, problems


def _fields(line: str) -> tuple[list[str], list[int], int, bool]:
    """Return a job line's dtypes, scales, repeats and whether to profile."""
    try:
        fields = ast.literal_eval(line.rstrip(",")) if len(line) <= _MAX_LINE else None
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        fields = None
    if not isinstance(fields, tuple) or len(fields) not in (3, 4):
        raise ValueError("this is neither a header nor a job line")
    dtypes = _listed(fields[0])
    scales = _listed(fields[1])
    profile = str(fields[3]).lower() if len(fields) == 4 else "false"
    if not dtypes or not all(isinstance(dtype, str) for dtype in dtypes):
        raise ValueError("the first field must be a dtype in quotes, or a list of them")
    if not scales:
        raise ValueError("the list of scales is empty")
    if profile not in ("true", "false", "1", "0"):
        raise ValueError("the fourth field must be True or False")
    return (
        [dtype.strip().lower() for dtype in dtypes],
        [_count(scale, "a scale") for scale in scales],
        _count(fields[2], "repeats"),
        profile in ("true", "1"),
    )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _count(value: Any, what: str) -> int:
    text = str(value).strip()
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{what} must be a whole number of at least 1")
    return int(text)
