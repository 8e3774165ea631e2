"""Parsing durations, for flags, config keys and Slurm's own output."""

import math
import re
from datetime import timedelta

from llmb_run.contract.errors import UserError

_DAY_S = 86_400
# Units must be written in this order, largest first.
_UNITS = {
    7 * _DAY_S: "w|weeks?",
    _DAY_S: "d|days?",
    3600: "h|hrs?|hours?",
    60: "m|mins?|minutes?",
    1: "s|secs?|seconds?",
}
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,9})?"
_WITH_UNITS = "".join(f"(?:({_NUMBER}) ?(?:{names}) ?)?" for names in _UNITS.values())
_CLOCK = r"(?:([0-9]{1,12})-)?([0-9]{1,12}(?::[0-9]{1,12}){0,2})"
_MAX_DAYS = 36_500
_DAYS_IN = {"month": 30, "year": 365}
# Up to this number, `m` may be meant as months, which is how restic and borg read it.
_MAX_LIKELY_MONTHS = 24


class AmbiguousDuration(ValueError):
    """The text can be read in two ways. The message shows how to write each."""


def parse_duration(text: str, *, as_sbatch: bool = False, may_be_months: bool = False) -> int:
    """Return the seconds in `90m`, `1h30m`, `1:30:00` or `2-00:00:00`, rounded up.

    `as_sbatch` also accepts sbatch's short forms, such as `30` and `1:30`. `may_be_months` rejects
    `3m` as ambiguous, for settings where months are a likely unit. The message of a ValueError is
    written to follow the name of the flag or key.
    """
    text = text.strip()
    total = _with_units(text, may_be_months)
    if total is None:
        total = _clock(text, as_sbatch)
    if total is None:
        _refuse_calendar_units(text)
        minutes = "30 (minutes), " if as_sbatch else ""
        raise ValueError(f"must be a time such as {minutes}90s, 30m, 1h30m, 7d or 1:30:00")
    if total > _MAX_DAYS * _DAY_S and not as_sbatch:
        raise ValueError(f"must be at most {_MAX_DAYS}d")
    return total


def _with_units(text: str, may_be_months: bool) -> int | None:
    found = re.fullmatch(_WITH_UNITS, text, re.IGNORECASE | re.ASCII)
    if not text or not found:
        return None
    weeks, days, hours, minutes, seconds = found.groups()
    if minutes and not (hours or seconds) and text[-1] in "mM":
        looks_like_months = not (weeks or days) and 0 < float(minutes) <= _MAX_LIKELY_MONTHS
        if text[-1] == "M" or (may_be_months and looks_like_months):
            months = float(minutes) * _DAYS_IN["month"]
            raise _ambiguous(text, f"{minutes}min for minutes or {months:g}d for months")
    parts = zip(found.groups(), _UNITS, strict=True)
    # As floats, 1.1h is a little over 3,960 s.
    return math.ceil(round(sum(float(amount or 0) * unit for amount, unit in parts), 6))


def _clock(text: str, as_sbatch: bool) -> int | None:
    found = re.fullmatch(_CLOCK, text)
    if not found:
        return None
    days = found[1]
    numbers = [int(number) for number in found[2].split(":")]
    if len(numbers) < 3 and not as_sbatch:
        if days:
            return None  # it may be part of a date
        if len(numbers) == 1:
            raise _ambiguous(text, f"{text}s, {text}min, {text}h or {text}d")
        first, second = numbers
        raise _ambiguous(text, f"{first}h{second}m or {first}m{second}s")
    # The first number is hours in D-HH[:MM] and HH:MM:SS, and minutes in MM[:SS].
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    total = sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return int(days or 0) * _DAY_S + total


def _refuse_calendar_units(text: str) -> None:
    if found := re.fullmatch(f"({_NUMBER}) ?(?:(mo|mon|months?)|y|yrs?|years?)", text.lower()):
        unit = "month" if found[2] else "year"
        days = float(found[1]) * _DAYS_IN[unit]
        raise _ambiguous(text, f"{days:g}d, since a {unit} has no fixed length")


def _ambiguous(text: str, spellings: str) -> AmbiguousDuration:
    return AmbiguousDuration(f"is ambiguous as '{text}'. Write {spellings}")


def duration_flag(flag: str, given: str | timedelta, may_be_months: bool = False) -> int:
    """Return a flag's duration in seconds. Raises UserError if it is invalid or zero."""
    try:
        if isinstance(given, timedelta):
            duration_s = math.ceil(given.total_seconds())
        else:
            duration_s = parse_duration(given, may_be_months=may_be_months)
    except ValueError as error:
        raise UserError(f"{flag} {error}.") from None
    if duration_s <= 0:
        raise UserError(f"{flag} must be longer than zero.")
    return duration_s
