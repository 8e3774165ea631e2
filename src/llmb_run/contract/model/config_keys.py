"""Reading the keys of a transformers configuration, with each value checked."""

import json
import math
from typing import Any

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json

# Far above any model's width or vocabulary.
MAX_SIZE = 2**24


class ConfigKeys:
    """Reads a configuration's values, and records which keys were read and what was wrong.

    Each getter takes every spelling of its key. A problem starts with the key that it concerns.
    """

    def __init__(self, config: Json, prefix: str = "") -> None:
        self._config = config
        self._prefix = prefix
        self._read: set[str] = set()
        self.problems: list[str] = []

    def __contains__(self, key: str) -> bool:
        return key in self._config

    def value(self, *keys: str, default: Any = None) -> Any:
        """Return the value as written, which may be null, or the default if the key is absent."""
        self._read.update(keys)
        written = [key for key in keys if key in self._config]
        for key in written[1:]:
            if self._config[key] != self._config[written[0]]:
                self.refuse(key, f"disagrees with {written[0]}, which means the same. Keep one.")
        return self._config[written[0]] if written else default

    def count(self, *keys: str, default: int | None = None, most: int = MAX_SIZE) -> int:
        """Return a positive integer. Null gives the default; without one, the key is required."""
        value = self.value(*keys)
        if value is None and default is not None:
            return default
        if type(value) is int and 0 < value <= most:
            return value
        self._mistyped(keys, f"a whole number from 1 to {most:,}")
        return 1

    def number(self, *keys: str, default: float | None = None, below: float = math.inf) -> float:
        """Return a number of at least 0. Null gives the default; without one, it is required."""
        value = self.value(*keys)
        if value is None and default is not None:
            return default
        if type(value) in (int, float) and 0 <= value < min(below, 1e30):
            return float(value)
        self._mistyped(keys, "a number from 0 " + ("up" if below == math.inf else f"to {below:g}"))
        return 1.0

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.value(key)
        if value is not None and not isinstance(value, bool):
            self._mistyped((key,), "true or false")
        return default if value is None else bool(value)

    def refuse(self, key: str, reason: str) -> None:
        """Record a problem with a key's value. `reason` continues the sentence."""
        shown = json.dumps(self._config.get(key), default=str)
        if len(shown) > 60:
            shown = f"{shown[:57]}..."
        self.problems.append(f"{self._prefix}{key}={shown} {reason}")

    def unread(self) -> list[str]:
        return [key for key in self._config if key not in self._read]

    def check(self) -> None:
        """Raise all problems so far as one UserError."""
        if self.problems:
            raise UserError(*dict.fromkeys(self.problems))

    def _mistyped(self, keys: tuple[str, ...], expected: str) -> None:
        if written := [key for key in keys if key in self._config]:
            self.refuse(written[0], f"must be {expected}.")
        else:
            self.problems.append(f"{self._prefix}{keys[0]} is missing. Give {expected}.")
