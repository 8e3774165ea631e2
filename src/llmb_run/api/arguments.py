"""Checking the arguments of the Python interface, and converting them to internal types."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

from pydantic import ConfigDict, PositiveInt, ValidationError, validate_call, with_config
from typing_extensions import TypedDict

from llmb_run.config.placement import Placement
from llmb_run.contract.errors import LlmbError, SystemFailure, UserError
from llmb_run.contract.paths import is_system_text, user_path
from llmb_run.contract.secrets.masking import scrubbed
from llmb_run.contract.text import as_list
from llmb_run.planning.flags import (
    DEDICATED_FLAGS,
    Flags,
    checked_env_sweeps,
    parse_env,
    parse_placement,
)
from llmb_run.planning.selection import Selection, parse_scales
from llmb_run.report.filters import Filter, Moment

_P = ParamSpec("_P")
_R = TypeVar("_R")
Names = str | Sequence[str]
Value = str | int | float | bool | Path
SlurmOptions = Mapping[str, Value | Sequence[str] | None]


@with_config(ConfigDict(extra="forbid"))
class Filters(TypedDict, total=False):
    workload: Names
    model_size: Names
    dtype: Names
    scale: int | Sequence[int]
    state: Names
    tag: Names
    batch: Names
    since: Moment
    until: Moment


@with_config(ConfigDict(extra="forbid"))
class JobOptions(TypedDict, total=False):
    """The flags of `submit` that select and set up jobs."""

    model_size: str | None
    dtype: Names
    scale: int | Sequence[int]
    max_scale: PositiveInt | None
    min_scale: bool
    exact_scales: bool
    file: str | Path | None
    force: bool
    skip_invalid: bool
    params: Mapping[str, Value | Sequence[Value]] | None
    env: Mapping[str, Value] | None
    sweep_env: Mapping[str, Sequence[Value]] | None
    slurm: SlurmOptions | None
    mbridge_args: Sequence[str]


@with_config(ConfigDict(extra="forbid"))
class AcceptOptions(TypedDict, total=False):
    partition: str
    nodelist: str
    nodes: PositiveInt
    reservation: str
    level: str
    duration: str
    queue_time: str
    paths: Sequence[str | Path]
    peers_only: bool
    baseline: str | Path
    retest: bool
    resume: bool
    params: Mapping[str, Value]


def public(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Validate the arguments against their annotations, and raise only an `LlmbError`."""

    @validate_call(config=ConfigDict(defer_build=True))
    @wraps(function)
    def validated(*args: _P.args, **kwargs: _P.kwargs) -> Callable[[], _R]:
        """Return the call without making it, so a ValidationError must be about the arguments."""
        positional = zip(inspect.signature(function).parameters, args, strict=False)
        for name, value in (*positional, *kwargs.items()):
            if not all(map(is_system_text, _texts(value))):
                reason = "It contains a NUL character or a lone surrogate. Remove it"
                raise UserError(f"{function.__name__}(), argument {name}: {reason}.")
        return partial(function, *args, **kwargs)

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            try:
                work = validated(*args, **kwargs)
            except ValidationError as error:
                raise UserError(*_argument_problems(function, error)) from None
            return work()
        except LlmbError:
            raise
        except OSError as error:
            raise SystemFailure.of(error) from error
        except Exception as error:
            problem = scrubbed(f"{type(error).__name__}: {error}")
            raise SystemFailure(f"Unexpected {problem}, in {function.__name__}().") from error

    return call


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str | Path):
        yield str(value)
    elif isinstance(value, Mapping | Sequence):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _argument_problems(function: Callable[..., object], error: ValidationError) -> Iterator[str]:
    """Yield a message for each bad argument. It omits the value, which may be a secret."""
    names: dict[str | int, str] = dict(enumerate(inspect.signature(function).parameters))
    reasons: dict[str | int, str] = {}
    for found in error.errors():
        place = found["loc"][0]
        is_extra = found["type"] == "unexpected_positional_argument"
        reasons.setdefault(place if is_extra else names.get(place, place), found["msg"])
    for argument, reason in reasons.items():
        yield f"{function.__name__}(), argument {argument}: {reason}. docs/python.md lists them."


def several(value: object) -> list[object]:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return [value]


def request_of(workload: Names, given: JobOptions) -> tuple[Selection, Flags]:
    size, file = given.get("model_size"), given.get("file")
    selection = replace(
        selection_of(workload, size, given.get("dtype", ()), given.get("scale", ())),
        max_scale=given.get("max_scale"),
        min_scale=given.get("min_scale", False),
        file=None if file is None else user_path(file),
    )
    settings = (given.get("params"), given.get("env"), given.get("sweep_env"), given.get("slurm"))
    flags = replace(
        flags_of(*settings, given.get("mbridge_args", ())),
        exact_scales=given.get("exact_scales", False),
        force=given.get("force", False),
        skip_invalid=given.get("skip_invalid", False),
    )
    return selection, flags


def selection_of(
    workload: Names, model_size: str | None, dtype: Names, scale: int | Sequence[int]
) -> Selection:
    return Selection(
        workloads=list(dict.fromkeys(as_list(workload))),
        size=model_size,
        dtypes=list(dict.fromkeys(name.lower() for name in as_list(dtype))),
        scales=parse_scales(",".join(map(str, several(scale)))),
    )


def flags_of(
    params: Mapping[str, Value | Sequence[Value]] | None,
    env: Mapping[str, Value] | None,
    sweep_env: Mapping[str, Sequence[Value]] | None,
    slurm: SlurmOptions | None,
    mbridge_args: Sequence[str] = (),
) -> Flags:
    if any("=" in name for name in env or {}):
        raise UserError("A name in env contains `=`. Use letters, digits and underscores.")
    sweeps = {name: list(map(str, values)) for name, values in (sweep_env or {}).items()}
    return Flags(
        env=parse_env([f"{name}={value}" for name, value in (env or {}).items()], mbridge_args),
        env_sweeps=checked_env_sweeps(sweeps),
        params={name: _swept(name, value) for name, value in (params or {}).items()},
        placement=_placement(slurm or {}),
    )


def _swept(name: str, value: Value | Sequence[Value]) -> list[str]:
    values = [str(item) for item in several(value)]
    if not values:
        raise UserError(f"Parameter '{name}' is an empty list. Give it a value.")
    return values


def _placement(options: SlurmOptions) -> Placement:
    """Parse sbatch options with the same checks as on the command line."""
    flags = {}
    others = []
    for name, value in options.items():
        text = ",".join(map(str, several(value)))
        if value is None or value is True:
            others.append(name)
        elif value is False or not text:
            continue  # such as an empty list of nodes to exclude
        elif name in DEDICATED_FLAGS:
            flags[name] = text
        else:
            others.append(f"{name}={text}")
    return parse_placement(flags, others)


def filter_of(filters: Filters) -> Filter:
    scales = [str(item) for item in several(filters["scale"])] if "scale" in filters else None
    return Filter.parse(**{**filters, "scale": scales})  # type: ignore[arg-type]
