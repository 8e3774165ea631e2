"""What a native job asks of the scheduler."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from llmb_run.config.durations import parse_duration
from llmb_run.config.models import Count, Model
from llmb_run.contract.text import FALSE_WORDS

# The value of `memory` that requests no amount, so that the scheduler's default applies.
NO_MEMORY_REQUEST = "none"


def seconds(time_limit: str) -> int:
    """Return a time limit in seconds. As with sbatch, a bare number is minutes."""
    return parse_duration(time_limit, as_sbatch=True)


def is_unlimited(time_limit: str) -> bool:
    """Whether sbatch reads this time as unlimited."""
    return re.fullmatch(r"unlimited|infinite|-1|0[0:-]*", time_limit.lower()) is not None


def clock(total_seconds: float) -> str:
    """Write a duration as sbatch does: [DAYS-]HH:MM:SS."""
    minutes, second = divmod(round(total_seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    time_of_day = f"{hour:02}:{minute:02}:{second:02}"
    return f"{days}-{time_of_day}" if days else time_of_day


def positive_duration(text: str) -> str:
    """Return a duration as sbatch writes it. Raises ValueError unless it is longer than zero."""
    if seconds(text) == 0:
        raise ValueError("must be longer than zero")
    return clock(seconds(text))


def _memory(text: str) -> str:
    if text.lower() in (NO_MEMORY_REQUEST, *FALSE_WORDS):
        return NO_MEMORY_REQUEST
    size = re.fullmatch(r"(\d+) ?(?:([MGT])I?B?)?", text.upper())
    if not size:
        raise ValueError("must be a whole size such as 64G, 0 for all of the node, or none")
    amount, unit = size.groups()
    if unit:
        return f"{amount}{unit}"
    return amount if int(amount) == 0 else f"{amount}M"


class Resources(Model):
    """One layer of resource settings. A field that is None comes from another layer."""

    time_limit: Annotated[str, AfterValidator(positive_duration)] | None = Field(
        default=None,
        description="The time limit, in any of sbatch's forms or as in `1h30m`. Default: the "
        "workload's.",
    )
    cpus_per_node: Count | None = Field(
        default=None,
        description="The cores on each node. Default: all if exclusive, else 4 per GPU or 1 per "
        "CPU rank.",
    )
    memory: Annotated[str, AfterValidator(_memory)] | None = Field(
        default=None,
        description="The memory on each node, or `none` for Slurm's default. Default: all if "
        "exclusive, else the workload's.",
    )
    exclusive: bool | None = Field(
        default=None,
        description="Whether a job has its nodes to itself. Default: true if it fills their GPUs.",
    )
    max_requeues: Annotated[int, Field(ge=0)] | None = Field(
        default=None,
        description="How often a job is requeued after preemption or a node's failure. Default: 2.",
    )
    stop_grace_s: Count | None = Field(
        default=None,
        description="The seconds to finish a step and save before the time limit. Default: 120, "
        "and at most a quarter of the limit.",
    )

    def given(self) -> dict[str, object]:
        """Return the fields that this layer sets."""
        return {name: getattr(self, name) for name in self.model_fields_set}


RESOURCE_NAMES = tuple(Resources.model_fields)
