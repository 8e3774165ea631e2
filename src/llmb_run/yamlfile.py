"""The one YAML reader, for the launcher and for a train.py started by hand.

It keeps line numbers, bounds what a file can expand to, and leaves scalars as the text that was
typed. A YAML loader would turn `010` into 8 and `1:30:00` into 5400; here the model or parameter
that takes a value gives it its type.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from llmb_run.contract.errors import UserError
from llmb_run.contract.sections import Items, Section
from llmb_run.contract.text import read_text

MAX_VALUES = 200_000
MAX_DEPTH = 40

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
# A non-breaking space in a line's indentation or after its key, as pasted from a web page.
_NO_BREAK_SPACE = re.compile(r"[ -]*(?:[\w.]\S*:)?\xa0")
_QUOTE_IT = "Put quotes around a value that starts with punctuation or contains ': '."


def read_yaml(path: Path, repeats_to_depth: int = 0) -> Section:
    """Read a file that holds one mapping. Keys may repeat in the top `repeats_to_depth` levels."""
    return parse_yaml(read_text(path), path, repeats_to_depth)


def read_metadata(path: Path) -> Section:
    """Read a workload's metadata.yaml. Outside recipes repeat keys, so the last one wins."""
    return read_yaml(path, repeats_to_depth=MAX_DEPTH)


def parse_yaml(text: str, path: Path, repeats_to_depth: int = 0) -> Section:
    """Like `read_yaml`, for text that has already been read. `path` is only for messages."""
    try:
        document = _Reader(text, path, repeats_to_depth).document()
    except yaml.YAMLError as error:
        raise UserError(_syntax_problem(path, text, error)) from None
    if document is None:
        raise UserError(f"{path}:1: the file is empty. Write its settings as `name: value` lines.")
    if not isinstance(document, Section):
        raise UserError(f"{path}:1: expected `name: value` lines at the top level.")
    return document


def _syntax_problem(path: Path, text: str, error: yaml.YAMLError) -> str:
    # The library's message quotes the line, which may hold a secret.
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        line = text.encode()[: getattr(error, "position", 0)].count(b"\n") + 1
        return f"{path}:{line}: the line contains a control character. Remove it."
    line = error.problem_mark.line + 1
    lines = [*text.split("\n"), ""]
    source = lines[line - 1]
    if "\t" in source.removesuffix(source.lstrip()):
        return f"{path}:{line}: the line is indented with a tab. Indent with spaces."
    # The parser reads a non-breaking space as text, and so only fails on a later line.
    for number, earlier in enumerate(lines[:line], 1):
        if _NO_BREAK_SPACE.match(earlier):
            return f"{path}:{number}: the line contains a non-breaking space. Use a plain space."
    problem = error.problem
    if error.context_mark:
        problem = f"{problem} in the value that starts on line {error.context_mark.line + 1}"
    return f"{path}:{line}: not valid YAML: {problem}. Check the indentation. {_QUOTE_IT}"


class _Reader:
    """Builds values from the parser's events.

    `yaml.compose` is not suitable. With libyaml it recurses in C, so deep nesting crashes PyYAML
    6.0.3 and older. It also rejects an anchor that is defined twice, as in two concatenated job
    files.
    """

    def __init__(self, text: str, path: Path, repeats_to_depth: int) -> None:
        self._next_event: Any = _LOADER(text).get_event
        self._path = path
        self._repeats_to_depth = repeats_to_depth
        # Each anchor's value, and the event that began it.
        self._anchors: dict[str, tuple[Any, Any]] = {}
        # The number of values, counted with every alias expanded.
        self._value_count = 0

    def document(self) -> Any:
        """Read the file's only document. Empty ones may follow it."""
        documents: list[Any] = []
        for event in iter(self._next_event, None):
            if type(event) is yaml.DocumentStartEvent:
                start = self._next_event()
                value = self._value(start, 1)
                if documents and value is not None:
                    problem = "a second YAML document starts here. Remove the `---`."
                    raise self._error(start, problem)
                documents.append(value)
        return documents[0] if documents else None

    def _value(self, event: Any, depth: int) -> Any:
        """Read the value that begins with `event`."""
        kind = type(event)
        if kind is yaml.AliasEvent:
            if event.anchor not in self._anchors:
                raise self._error(event, f"this alias has no matching anchor above it. {_QUOTE_IT}")
            value = self._anchors[event.anchor][0]
            self._count_expanded(value, event, depth)
            return value
        self._count(event, depth)
        if kind is yaml.MappingStartEvent:
            value = self._section(event, depth)
        elif kind is yaml.SequenceStartEvent:
            value = self._items(depth)
        elif event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            raise self._error(event, f"'!' starts a YAML tag. {_QUOTE_IT}")
        elif event.implicit[0] and event.value in _NULLS:
            value = None
        else:
            value = event.value
        if event.anchor:
            self._anchors[event.anchor] = (value, event)
        return value

    def _items(self, depth: int) -> Items:
        items = Items()
        while type(event := self._next_event()) is not yaml.SequenceEndEvent:
            index = len(items)
            items.append(self._value(event, depth + 1))
            items.lines[index] = event.start_mark.line + 1
            if getattr(self._unaliased(event), "style", None):
                items.quoted.add(index)
        return items

    def _section(self, start: Any, depth: int) -> Section:
        section = Section(start.start_mark.line + 1)
        merged: list[Section] = []
        while type(key_event := self._next_event()) is not yaml.MappingEndEvent:
            if isinstance(self._value(key_event, depth + 1), Section | Items):
                raise self._error(key_event, f"a key must be a name. {_QUOTE_IT}")
            key = self._unaliased(key_event).value
            event = self._next_event()
            value = self._value(event, depth + 1)
            if key == "<<":
                merged += self._mergeable(value, event)
                continue
            if key in section:
                if depth > self._repeats_to_depth:
                    problem = f"'{key}' is already set on line {section.lines[key]}. Keep one."
                    raise self._error(key_event, problem)
                section.quoted.discard(key)
            section.put(key, key_event.start_mark.line + 1, value)
            if value is None:
                section.null_spellings[key] = self._unaliased(event).value
            elif getattr(self._unaliased(event), "style", None):
                section.quoted.add(key)
        for source in merged:
            section.inherit(source)
        return section

    def _unaliased(self, event: Any) -> Any:
        """Return the event that shows how a value was written. For an alias, its anchor's."""
        if type(event) is not yaml.AliasEvent:
            return event
        return self._anchors[str(event.anchor)][1]

    def _mergeable(self, value: Any, event: Any) -> list[Section]:
        sources = value if isinstance(value, Items) else [value]
        if not all(isinstance(source, Section) for source in sources):
            raise self._error(event, "`<<` merges mappings only. Point it at a mapping's anchor.")
        return sources

    def _count_expanded(self, value: Any, alias: Any, depth: int) -> None:
        """Count an alias's values toward the limits, since readers of the result visit them all."""
        self._count(alias, depth)
        if isinstance(value, Section):
            self._value_count += len(value)
            value = list(value.values())
        if isinstance(value, list):
            for item in value:
                self._count_expanded(item, alias, depth + 1)

    def _count(self, event: Any, depth: int) -> None:
        # The innermost collection's scalars are one level below it.
        if depth > MAX_DEPTH + 1:
            raise self._error(event, f"nested more than {MAX_DEPTH} deep. Flatten it.")
        self._value_count += 1
        if self._value_count > MAX_VALUES:
            problem = f"with its aliases expanded, the file has over {MAX_VALUES:,} values."
            raise self._error(event, f"{problem} Split it, or nest fewer aliases.")

    def _error(self, event: Any, problem: str) -> UserError:
        return UserError(f"{self._path}:{event.start_mark.line + 1}: {problem}")
