"""YAML mappings and lists that record the line and the quoting of each entry."""

from typing import Any


class Section(dict[str, Any]):
    """A mapping that knows the line of each key."""

    def __init__(self, line: int = 1) -> None:
        self.line = line
        self.lines: dict[str, int] = {}
        # Every key as written, repeats included: (key, line, value).
        self.entries: list[tuple[str, int, Any]] = []
        # For each value that is None, whether it was `null`, `~` or nothing.
        self.null_spellings: dict[str, str] = {}
        # The keys whose value is in quotes.
        self.quoted: set[str] = set()

    def put(self, key: str, line: int, value: Any) -> None:
        """Set a key, and record the line that it is on."""
        self[key] = value
        self.lines[key] = line
        self.entries.append((key, line, value))

    def inherit(self, source: "Section") -> None:
        """Copy the keys that this section lacks from `source`, as YAML's `<<` does."""
        for key, value in source.items():
            if key in self:
                continue
            self.put(key, source.lines[key], value)
            if value is None:
                self.null_spellings[key] = source.null_spellings[key]
            if key in source.quoted:
                self.quoted.add(key)


class Items(list[Any]):
    """A list that knows the line of each item."""

    def __init__(self) -> None:
        self.lines: dict[int, int] = {}
        # The positions of the items that are in quotes.
        self.quoted: set[int] = set()
