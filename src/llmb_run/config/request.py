"""A request for jobs, as one line of a job file or one match of the flags makes it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_JOBS = 10_000


@dataclass(frozen=True)
class JobRequest:
    target: str  # KEY_SIZE
    dtypes: Sequence[str]
    scales: Sequence[int]
    repeats: int = 1
    profile: bool = False
    add_profile: bool = False
    proxy: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    # Each parameter's alternatives. The jobs are their cross-product.
    params: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # Prefixes for messages, such as "jobs.yaml:12: ", by what the message is about.
    where: str = ""
    where_is: Mapping[str, str] = field(default_factory=dict)
    # Nobody asked for this one by name, so a fault in it is a notice.
    discovered: bool = False

    def job_count(self) -> int:
        combinations = math.prod(len(values) for values in self.params.values())
        return (
            combinations * len(self.dtypes) * len(self.scales) * (self.repeats + self.add_profile)
        )

    def at(self, subject: str) -> str:
        return self.where_is.get(subject, self.where)
