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
    # Each variable's and each parameter's alternatives. The jobs are their cross-product.
    env_sweeps: Mapping[str, Sequence[str]] = field(default_factory=dict, kw_only=True)
    params: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # For these jobs alone. Only a baseline gives one.
    placement: Placement = field(default_factory=Placement)
    # Prefixes for messages, such as "jobs.yaml:12: ", by what the message is about.
    where: str = ""
    where_is: Mapping[str, str] = field(default_factory=dict)
    # Found by discovery, not asked for by name, so a problem with it is only a notice.
    discovered: bool = False

    def job_count(self) -> int:
        """How many jobs this expands to."""
        sweeps = [*self.env_sweeps.values(), *self.params.values()]
        combinations = math.prod(len(values) for values in sweeps)
        runs = self.repeats + 1 if self.add_profile else self.repeats
        return combinations * len(self.dtypes) * len(self.scales) * runs

    def at(self, subject: str) -> str:
        """The prefix for a message about a parameter or setting: the place where it was set."""
        return self.where_is.get(subject, self.where)
