"""Which environment variables are secret."""

import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

MASK = "***"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# PGPASSWORD and APIKEY are secrets; TOKENIZERS_PARALLELISM and MONKEY are not.
_SECRET_WORD = re.compile(r".*(TOKEN|SECRET|PASSWORD|CREDENTIALS)|(API|ACCESS)?KEY")


def is_secret(name: str, listed: Collection[str] = ()) -> bool:
    return name in listed or _sounds_secret(name)


@cache
def _sounds_secret(name: str) -> bool:
    return any(_SECRET_WORD.fullmatch(word.upper()) for word in _WORDS.findall(name))


def masked(environment: Mapping[str, Any], listed: Collection[str] = ()) -> dict[str, Any]:
    return {name: MASK if is_secret(name, listed) else value for name, value in environment.items()}


def secret_values(environment: Mapping[str, Any], listed: Collection[str] = ()) -> list[str]:
    """The values to look for in text, longest first. Short ones such as `1` would match all."""
    values = {str(value) for name, value in environment.items() if is_secret(name, listed)}
    return sorted((value for value in values if len(value) >= 6), key=len, reverse=True)


def scrubbed(text: str, values: Collection[str]) -> str:
    for value in values:
        text = text.replace(value, MASK)
    return text
