"""What a native job asks of the scheduler."""

import math
import re
from typing import Annotated

from pydantic import AfterValidator, Field

from llmb_run.config.models import Count, Model


def seconds(time_limit: str) -> int:
    """A time in any of sbatch's forms, or with a unit."""
    if unit := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", time_limit.lower()):
        return math.ceil(float(unit[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[unit[2]])
    parts = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time_limit)
    if not parts:
        raise ValueError("must be a time such as 30 (minutes), 1:30:00, 2-00:00:00 or 2h")
    numbers = [int(number) for number in parts[2].split(":")]
    units = (3600, 60, 1) if parts[1] or len(numbers) == 3 else (60, 1)
    return int(parts[1] or 0) * 86400 + sum(n * u for n, u in zip(numbers, units, strict=False))


def clock(total_seconds: float) -> str:
    minutes, second = divmod(round(total_seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return f"{f'{days}-' if days else ''}{hour:02}:{minute:02}:{second:02}"


def _time_limit(text: str) -> str:
    if seconds(text) == 0:
        raise ValueError("must be longer than zero")
    return clock(seconds(text))


def _memory(text: str) -> str:
    size = re.fullmatch(r"(\d+) ?(?:([MGT])I?B?)?", text.upper())
    if not size:
        raise ValueError("must be a whole size such as 64G, or 0 for all of the node")
    return size[1] + (size[2] or ("M" if int(size[1]) else ""))


class Resources(Model):
    time_limit: Annotated[str, AfterValidator(_time_limit)] | None = None
    cpus_per_node: Count | None = None
    memory: Annotated[str, AfterValidator(_memory)] | None = None
    exclusive: bool | None = None
    max_requeues: Annotated[int, Field(ge=0)] | None = None
    stop_grace_s: Count | None = None

    def given(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.model_fields_set}


RESOURCE_NAMES = tuple(Resources.model_fields)
