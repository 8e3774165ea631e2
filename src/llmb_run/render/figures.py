"""Numbers and lists as short text."""

from collections.abc import Sequence

_MAX_NAMED = 8


def formatted(value: float | None, style: str, unit: str = "") -> str:
    """Format a value, or return a dash if it is missing."""
    return "-" if value is None else format(value, style) + unit


def number(value: float | None) -> str:
    """Format a value with about four digits."""
    return formatted(value, ",.0f" if value and abs(value) >= 1000 else ".4g")


def percent(share: float | None) -> str:
    return formatted(share, ".1%")


def first_few(names: Sequence[str], separator: str = ", ") -> str:
    """Join the names, ending a long list with "and N more"."""
    text = separator.join(names[:_MAX_NAMED])
    if len(names) > _MAX_NAMED:
        text += f" and {len(names) - _MAX_NAMED} more"
    return text
