"""Sweeps: every combination of the values, and the settings in which the jobs differ."""

import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

_T = TypeVar("_T")


def combinations(alternatives: Mapping[str, Sequence[_T]]) -> Iterator[dict[str, _T]]:
    """Yield each way to choose one value for every name. The last name changes fastest."""
    for values in itertools.product(*alternatives.values()):
        yield dict(zip(alternatives, values, strict=True))


def variable_sets(sweeps: Mapping[str, Sequence[str]]) -> Iterator[dict[str, str]]:
    """Yield the variables of each job of a sweep. An empty value leaves its variable out."""
    for chosen in combinations(sweeps):
        yield {name: value for name, value in chosen.items() if value}


def differing(settings: Sequence[Mapping[str, object]]) -> list[dict[str, object]]:
    """Return each job's values of the settings that differ between jobs, or None if unset."""
    names = dict.fromkeys(name for of_job in settings for name in of_job)
    swept = [name for name in names if len({repr(of_job.get(name)) for of_job in settings}) > 1]
    return [{name: of_job.get(name) for name in swept} for of_job in settings]


def assignment(name: str, value: object) -> str:
    """Return NAME=VALUE, as --set and --env read it."""
    return f"{name}={str(value).lower() if isinstance(value, bool) else value}"


def in_words(settings: Mapping[str, object]) -> str:
    """Return settings as text for a table. An unset one has an empty value."""
    return " ".join(
        f"{name}=" if value is None else shlex.quote(assignment(name, value))
        for name, value in settings.items()
    )
