"""Changing one value in a cluster_config.yaml, and leaving every other byte as the user wrote it.

The YAML parser gives the position of each value, and the new text is spliced in there. The result
is parsed again, and saved only if that one value has changed.
"""

import json
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import write_atomically
from llmb_run.contract.text import as_list, read_text
from llmb_run.yamlfile import parse_yaml

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_INSTALLED = ("workloads", "installed")
_BOM = "\ufeff"
_LINE_BREAK = re.compile(r"\r\n?|\n")
_ANCHOR = re.compile(r"&[\w-]+[ \t]*")
# What `surrogateescape` makes of a comment in another encoding. The parser would reject it.
_BAD_BYTE = re.compile("[\udc80-\udcff]")


def add_installed(path: Path, keys: Sequence[str]) -> None:
    """Append the keys that `workloads.installed` does not list yet."""
    installed = as_list(stored_value(path, _INSTALLED)) or []
    if new := [key for key in keys if key not in installed]:
        _edit(path, _INSTALLED, [*installed, *new], f"add {', '.join(new)} to workloads.installed")


def set_value(path: Path, keys: Sequence[str], value: str | None) -> None:
    """Set the value under these nested keys, adding any keys that are missing."""
    if stored_value(path, keys) != value:
        _edit(path, keys, value, f"set {'.'.join(keys)} to {value}")


def stored_value(path: Path, keys: Sequence[str]) -> str | None:
    """Return the value under these nested keys, as typed in the file."""
    value: Any = parse_yaml(read_text(path), path)
    for key in keys:
        value = (value or {}).get(key)
    return cast(str | None, value)


def scalar(text: str) -> str:
    """Quote the text unless YAML would read it back unchanged."""
    is_plain = re.fullmatch(r"[\w/][\w./-]*", text) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=False)


def _edit(path: Path, keys: Sequence[str], value: Any, change: str) -> None:
    """Write the value into the file, or raise UserError if anything else would change."""
    expected = _with_value(parse_yaml(read_text(path), path), keys, value)
    content = path.read_bytes()
    encoding = json.detect_encoding(content).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if content.startswith(b"\xff") else "-be"
    try:
        text = content.decode(encoding, "surrogateescape")
        bom = _BOM if text.startswith(_BOM) else ""
        text = text.removeprefix(bom)
        events = yaml.parse(_BAD_BYTE.sub("\ufffd", text), _LOADER)
        root = _read_node(next(e for e in events if isinstance(e, yaml.NodeEvent)), events)
        edited = _splice(text, root, keys, value, is_root=True)
        is_correct = parse_yaml(_BAD_BYTE.sub("\ufffd", edited), path) == expected
        content = (bom + edited).encode(encoding, "surrogateescape")
    except (UserError, UnicodeError):
        is_correct = False
    if not is_correct:
        raise UserError(f"{path} cannot be edited safely, so {change} by hand.")
    target = path.resolve()
    mode = stat.S_IMODE(target.stat().st_mode)
    write_atomically(target, content.decode(errors="surrogateescape"), mode, exact_mode=True)


def _with_value(section: Mapping[str, Any] | None, keys: Sequence[str], value: Any) -> Any:
    if not keys:
        return value
    section = section or {}
    return {**section, keys[0]: _with_value(section.get(keys[0]), keys[1:], value)}


@dataclass(frozen=True)
class _YamlNode:
    """A value and its position. `yaml.compose` would reject an anchor that is defined twice."""

    event: Any
    end: int
    # A list's items, or a mapping's keys and values in turn.
    children: list["_YamlNode"]


def _read_node(event: Any, events: Iterator[Any]) -> _YamlNode:
    if not isinstance(event, yaml.CollectionStartEvent):
        return _YamlNode(event, event.end_mark.index, [])
    children = []
    last = next(events)
    while not isinstance(last, yaml.CollectionEndEvent):
        children.append(_read_node(last, events))
        last = next(events)
    end = cast(Any, last).end_mark.index if event.flow_style else children[-1].end
    return _YamlNode(event, end, children)


def _splice(text: str, mapping: _YamlNode, keys: Sequence[str], value: Any, is_root: bool) -> str:
    """Return the text with the value written under these keys of the mapping."""
    names, nodes = mapping.children[::2], mapping.children[1::2]
    # None between braces, where indentation means nothing.
    indent = None if mapping.event.flow_style else names[0].event.start_mark.column
    for name, node in zip(names, nodes, strict=True):
        if getattr(name.event, "value", None) != keys[0]:
            continue
        if isinstance(node.event, yaml.AliasEvent):
            raise UserError("The value is shared with another key.")
        if node.children and keys[1:]:
            return _splice(text, node, keys[1:], value, is_root=False)
        if node.children and isinstance(value, list):
            return _append(text, node, value[len(node.children) :])
        return _replace(text, node, _with_value(None, keys[1:], value), indent)
    entry = _with_value(None, keys, value)
    if indent is None:
        at = mapping.event.end_mark.index
        return text[:at] + _inline(entry)[1:-1] + (", " if names else "") + text[at:]
    if is_root:
        return _insert_lines(text, mapping.end, _block(entry, indent))
    at = names[0].event.start_mark.index
    lines = [*_block(entry, indent), " " * indent]
    return text[:at] + _line_break(text).join(lines)[indent:] + text[at:]


def _append(text: str, items: _YamlNode, new: Sequence[str]) -> str:
    """Add items after the last one of a list, in that list's style."""
    last = items.children[-1]
    if items.event.flow_style:
        return f"{text[: last.end]}, {_inline(new)[1:-1]}{text[last.end :]}"
    dash_indent = re.findall(r"[\r\n]( *)-", text[: last.event.start_mark.index])[-1]
    return _insert_lines(text, last.end, _block(new, len(dash_indent)))


def _replace(text: str, node: _YamlNode, value: Any, indent: int | None) -> str:
    """Replace a scalar, a null, `[]` or `{}`. Its anchor and its comments stay."""
    start = node.event.start_mark.index
    end = start + len(text[start : node.end].rstrip())  # a block scalar includes its line breaks
    if anchor := _ANCHOR.match(text, start, end):
        start = anchor.end()
    if not isinstance(node.event, yaml.ScalarEvent) and "#" in text[start:end]:
        at = node.event.end_mark.index
        return text[:at] + _inline(value)[1:-1] + text[at:]
    if indent is None or not isinstance(value, dict | list):
        return text[:start] + (" " if start == end else "") + _inline(value) + text[end:]
    before = text[:start].rstrip(" \t")
    return _insert_lines(before + text[end:], len(before), _block(value, _below(indent, value)))


def _insert_lines(text: str, after: int, lines: Sequence[str]) -> str:
    """Insert whole lines below the line on which the text up to `after` ends."""
    line_break = _line_break(text)
    new = "".join(line + line_break for line in lines)
    if found := _LINE_BREAK.search(text, after - 1):
        return text[: found.end()] + new + text[found.end() :]
    return text + line_break + new


def _line_break(text: str) -> str:
    found = _LINE_BREAK.search(text)
    return found[0] if found else "\n"


def _below(indent: int, value: Any) -> int:
    """Return the indent of a key's value. A list is indented by as much again as its key."""
    return indent + (max(indent, 2) if isinstance(value, list) else 2)


def _block(value: Any, indent: int) -> list[str]:
    """Write a list, or a mapping with one key, as indented lines."""
    margin = " " * indent
    if not isinstance(value, dict):
        return [f"{margin}- {scalar(item)}" for item in value]
    [(key, inner)] = value.items()
    if isinstance(inner, dict | list):
        return [f"{margin}{scalar(key)}:", *_block(inner, _below(indent, inner))]
    return [f"{margin}{scalar(key)}: {_inline(inner)}"]


def _inline(value: Any) -> str:
    """Write a value on one line, with brackets or braces if it is a collection."""
    if isinstance(value, dict):
        [(key, inner)] = value.items()
        return f"{{{scalar(key)}: {_inline(inner)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(scalar, value))}]"
    return "null" if value is None else scalar(value)
