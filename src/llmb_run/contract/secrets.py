"""Telling which environment variables are secret, and hiding their values."""

import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

MASK = "***"

# A shorter value, such as `1`, would match all over a log.
_SHORTEST_SECRET = 6
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# PGPASSWORD and APIKEY are secrets; TOKENIZERS_PARALLELISM and MONKEY are not.
_SECRET_WORD = re.compile(r".*(TOKEN|SECRET|PASSWORD|CREDENTIALS)|(API|ACCESS)?KEY")


def is_secret(name: str, listed: Collection[str] = ()) -> bool:
    """Whether a variable is among those `listed`, or has a word such as TOKEN in its name."""
    return name in listed or _sounds_secret(name)


@cache
def _sounds_secret(name: str) -> bool:
    return any(_SECRET_WORD.fullmatch(word.upper()) for word in _WORDS.findall(name))


def masked(environment: Mapping[str, Any], listed: Collection[str] = ()) -> dict[str, Any]:
    """A copy of the variables, with the value of each secret one hidden."""
    return {name: MASK if is_secret(name, listed) else value for name, value in environment.items()}


def secret_values(environment: Mapping[str, Any], listed: Collection[str] = ()) -> list[str]:
    """The secret values to look for in text, longest first."""
    values = {str(value) for name, value in environment.items() if is_secret(name, listed)}
    long_enough = [value for value in values if len(value) >= _SHORTEST_SECRET]
    return sorted(long_enough, key=len, reverse=True)


def scrubbed(text: str, values: Collection[str]) -> str:
    """The text with each of these values hidden."""
    for value in values:
        text = text.replace(value, MASK)
    return text
