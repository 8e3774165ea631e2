"""A request for jobs, before it is checked against the catalog and planned."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from llmb_run.config.placement import Placement

MAX_JOBS = 10_000


@dataclass(frozen=True)
class JobRequest:
    """The jobs that one line or task of a job file, or one match of the flags, asks for."""

    target: str  # KEY_SIZE
    dtypes: Sequence[str]
    scales: Sequence[int]
    repeats: int = 1
    profile: bool = False
    add_profile: bool = False
    proxy: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    # The values to sweep for each variable and each parameter. There is one job for each
    # combination.
    env_sweeps: Mapping[str, Sequence[str]] = field(default_factory=dict, kw_only=True)
    params: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # Placement for these jobs only. Only a baseline sets it.
    placement: Placement = field(default_factory=Placement)
    # Message prefixes such as "jobs.yaml:12: ": the default one, and one for each setting.
    where: str = ""
    where_is: Mapping[str, str] = field(default_factory=dict)
    # True if it was discovered rather than named, so that a problem with it is only a warning.
    discovered: bool = False
    # With --min-scale: a job that its parameters make too large moves up, at most to this scale.
    may_grow_to: float = 0

    def job_count(self) -> int:
        """Return the number of jobs that this expands to."""
        sweeps = [*self.env_sweeps.values(), *self.params.values()]
        combinations = math.prod(len(values) for values in sweeps)
        runs = self.repeats + 1 if self.add_profile else self.repeats
        return combinations * len(self.dtypes) * len(self.scales) * runs

    def at(self, subject: str) -> str:
        """Return the prefix for a message about a setting, which says where it was set."""
        return self.where_is.get(subject, self.where)
