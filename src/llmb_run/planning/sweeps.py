"""Sweeps: every combination of the alternatives, and what tells the resulting jobs apart."""

import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

_T = TypeVar("_T")


def combinations(alternatives: Mapping[str, Sequence[_T]]) -> Iterator[dict[str, _T]]:
    """Each way to choose one value for every name. The last name changes fastest."""
    for values in itertools.product(*alternatives.values()):
        yield dict(zip(alternatives, values, strict=True))


def variable_sets(sweeps: Mapping[str, Sequence[str]]) -> Iterator[dict[str, str]]:
    """The variables of each job of a sweep. An empty alternative leaves its variable alone."""
    for chosen in combinations(sweeps):
        yield {name: value for name, value in chosen.items() if value}


def differing(settings: Sequence[Mapping[str, object]]) -> list[dict[str, object]]:
    """Each job's values of the settings that are not the same in all. None where it has none."""
    names = dict.fromkeys(name for of_job in settings for name in of_job)
    swept = [name for name in names if len({repr(of_job.get(name)) for of_job in settings}) > 1]
    return [{name: of_job.get(name) for name in swept} for of_job in settings]


def assignment(name: str, value: object) -> str:
    """NAME=VALUE, as --set and --env read it."""
    return f"{name}={str(value).lower() if isinstance(value, bool) else value}"


def in_words(settings: Mapping[str, object]) -> str:
    """Settings as a table shows them. One that a job leaves alone has an empty value."""
    return " ".join(
        f"{name}=" if value is None else shlex.quote(assignment(name, value))
        for name, value in settings.items()
    )
