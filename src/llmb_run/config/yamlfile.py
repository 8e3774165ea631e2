"""YAML with line numbers, bounded in size, whose scalars stay the text that was typed.

A YAML loader would turn `010` into 8 and `1:30:00` into 5400. Here the model that takes a value
gives it its type.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from llmb_run.contract.errors import UserError
from llmb_run.contract.text import open_text

MAX_BYTES = 4 * 1024 * 1024
MAX_VALUES = 200_000
MAX_DEPTH = 40

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_QUOTE_IT = "Put quotes around a value that starts with punctuation or holds ': '."


class Section(dict[str, Any]):
    """A mapping that knows the line of each key."""

    def __init__(self, line: int = 1) -> None:
        super().__init__()
        self.line = line
        self.lines: dict[str, int] = {}
        # Every key as written, repeats included: (key, line, value).
        self.entries: list[tuple[str, int, Any]] = []
        self.null_spellings: dict[str, str] = {}

    def put(self, key: str, line: int, value: Any) -> None:
        self[key] = value
        self.lines[key] = line
        self.entries.append((key, line, value))


class Items(list[Any]):
    """A list that knows the line of each item."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[int, int] = {}


def read_text(path: Path) -> str:
    with open_text(path, errors="replace") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES or path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than 4 MB. Split it.")
    for number, line in enumerate(text.split("\n") if "\ufffd" in text else (), 1):
        if "\ufffd" in line.partition(" #")[0] and not line.lstrip().startswith("#"):
            raise UserError(f"{path}:{number}: this line is not UTF-8. Save the file as UTF-8.")
    return text


def read_yaml(path: Path, repeats_to_depth: int = 0) -> Section:
    """Keys may repeat only in the outer `repeats_to_depth` levels."""
    text = read_text(path)
    builder = _Builder(path, repeats_to_depth)
    try:
        for event in yaml.parse(text, Loader=_LOADER):
            builder.take(event)
    except yaml.YAMLError as error:
        raise UserError(_syntax_problem(path, text, error)) from None
    if not builder.documents or builder.documents[0] is None:
        raise UserError(f"{path}:1: the file is empty. Write its settings as `name: value` lines.")
    if not isinstance(builder.documents[0], Section):
        raise UserError(f"{path}:1: expected `name: value` lines at the top level.")
    return builder.documents[0]


def _syntax_problem(path: Path, text: str, error: yaml.YAMLError) -> str:
    # The library's own message quotes the line, which may hold a secret.
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        line = text.encode()[: getattr(error, "position", 0)].count(b"\n") + 1
        return f"{path}:{line}: the line holds a control character. Remove it."
    line = error.problem_mark.line + 1
    source = [*text.split("\n"), ""][line - 1]
    if "\t" in source[: len(source) - len(source.lstrip())]:
        return f"{path}:{line}: the line is indented with a tab. Indent with spaces."
    began = f" in what starts on line {error.context_mark.line + 1}" if error.context_mark else ""
    return (
        f"{path}:{line}: not valid YAML: {error.problem}{began}. Check the indentation. {_QUOTE_IT}"
    )


@dataclass
class _Open:
    """A collection whose end is still to come."""

    value: Section | Items
    anchor: str | None
    line: int
    values_before: int
    key: tuple[str, int] | None = None
    merged: list[Section] = field(default_factory=list)


class _Builder:
    def __init__(self, path: Path, repeats_to_depth: int) -> None:
        self.documents: list[Any] = []
        self._path = path
        self._repeats_to_depth = repeats_to_depth
        self._open: list[_Open] = []
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0  # as many as there would be with every alias written out

    def take(self, event: Any) -> None:
        kind, line = type(event), event.start_mark.line + 1
        if kind is yaml.ScalarEvent:
            if event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
                raise self._error(line, f"'!' starts a YAML tag. {_QUOTE_IT}")
            value = None if event.implicit[0] and event.value in _NULLS else event.value
            if event.anchor:
                self._anchors[event.anchor] = (value, 1)
            self._count(1, line)
            self._add(value, line, event.value)
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            if len(self._open) >= MAX_DEPTH:
                raise self._error(line, f"nested more than {MAX_DEPTH} deep. Flatten it.")
            collection = Section(line) if kind is yaml.MappingStartEvent else Items()
            self._open.append(_Open(collection, event.anchor, line, self._values))
            self._count(1, line)
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            self._close(self._open.pop())
        elif kind is yaml.AliasEvent:
            if event.anchor not in self._anchors:
                raise self._error(line, f"this alias names no anchor above it. {_QUOTE_IT}")
            value, size = self._anchors[event.anchor]
            self._count(size, line)
            self._add(value, line, "")

    def _close(self, done: _Open) -> None:
        if isinstance(done.value, Section):
            for source in done.merged:
                for key, value in source.items():
                    if key not in done.value:
                        done.value.put(key, source.lines[key], value)
                done.value.null_spellings = source.null_spellings | done.value.null_spellings
        if done.anchor:
            self._anchors[done.anchor] = (done.value, self._values - done.values_before)
        self._add(done.value, done.line, "")

    def _add(self, value: Any, line: int, typed: str) -> None:
        if not self._open:
            if self.documents and value is not None:
                raise self._error(line, "a second YAML document starts here. Remove the `---`.")
            self.documents.append(value)
            return
        parent = self._open[-1]
        if isinstance(parent.value, Items):
            parent.value.lines[len(parent.value)] = line
            parent.value.append(value)
        elif parent.key is None:
            if isinstance(value, Section | Items):
                raise self._error(line, f"a key must be a name. {_QUOTE_IT}")
            parent.key = (value or typed, line)
        else:
            (key, key_line), parent.key = parent.key, None
            if key == "<<":
                parent.merged += self._mergeable(value, line)
                return
            if key in parent.value and len(self._open) > self._repeats_to_depth:
                first = parent.value.lines[key]
                raise self._error(key_line, f"'{key}' is already set on line {first}. Keep one.")
            parent.value.put(key, key_line, value)
            if value is None:
                parent.value.null_spellings[key] = typed

    def _mergeable(self, value: Any, line: int) -> list[Section]:
        sources = value if isinstance(value, Items) else [value]
        if not all(isinstance(source, Section) for source in sources):
            raise self._error(line, "`<<` merges mappings only. Point it at a mapping's anchor.")
        return list(sources)

    def _count(self, values: int, line: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            problem = f"with its aliases expanded, the file holds over {MAX_VALUES:,} values."
            raise self._error(line, f"{problem} Split it, or nest fewer aliases.")

    def _error(self, line: int, problem: str) -> UserError:
        return UserError(f"{self._path}:{line}: {problem}")
