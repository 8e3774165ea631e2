"""Changing a cluster_config.yaml without touching the user's edits."""

import json
import re
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import yaml

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import write_atomically
from llmb_run.contract.text import as_list, read_text
from llmb_run.yamlfile import parse_yaml


def add_installed(path: Path, keys: Sequence[str]) -> None:
    """Append the keys that `workloads.installed` lacks."""
    text = read_text(path)
    config = parse_yaml(text, path)
    workloads = config.get("workloads") or {}
    installed = as_list(workloads.get("installed")) or []
    new = [key for key in keys if key not in installed]
    if not new:
        return
    # ruamel.yaml is slow to import, and nothing else needs it.
    from llmb_run.config.cluster.round_trip import YAMLError, with_installed

    try:
        edited = with_installed(text, installed, new)
    except YAMLError:
        edited = text
    expected = _with_value(config, ("workloads", "installed"), [*installed, *new])
    _write_if_right(path, edited, expected, f"add {', '.join(new)} to workloads.installed")


def stored_value(path: Path, keys: Sequence[str]) -> str | None:
    """Return the text under these nested keys, as the file has it."""
    value: Any = parse_yaml(read_text(path), path)
    for key in keys:
        value = (value or {}).get(key)
    return cast(str | None, value)


def set_value(path: Path, keys: Sequence[str], value: str | None) -> None:
    """Set the value under these nested keys, adding those that the file lacks."""
    text = read_text(path)
    config = parse_yaml(text, path)
    expected = _with_value(config, keys, value)
    if stored_value(path, keys) != value:
        document = cast(yaml.MappingNode, yaml.compose(text, yaml.BaseLoader))
        edited = _spliced(text, document, keys, value)
        _write_if_right(path, edited, expected, f"set {'.'.join(keys)} to {value}")


def _with_value(section: Mapping[str, Any] | None, keys: Sequence[str], value: Any) -> Any:
    if not keys:
        return value
    section = section or {}
    return {**section, keys[0]: _with_value(section.get(keys[0]), keys[1:], value)}


def _spliced(text: str, mapping: yaml.MappingNode, keys: Sequence[str], value: str | None) -> str:
    """Return the text with the value written into this mapping of it, and all else as it is."""
    indent = None if mapping.flow_style else mapping.value[0][0].start_mark.column
    for key, node in mapping.value:
        if key.value != keys[0]:
            continue
        if keys[1:] and isinstance(node, yaml.MappingNode):
            return _spliced(text, node, keys[1:], value)
        before = text[: node.start_mark.index].rstrip(" ")
        return before + _nested(keys[1:], value, indent) + text[node.end_mark.index :]
    entry = f"{scalar(keys[0])}:{_nested(keys[1:], value, indent)}"
    if indent is None:
        at = text.index("{", mapping.start_mark.index) + 1
        entry += ", " if mapping.value else ""
    else:
        at = mapping.value[0][0].start_mark.index
        entry += "\n" + " " * indent
    return text[:at] + entry + text[at:]


def _nested(keys: Sequence[str], value: str | None, indent: int | None) -> str:
    """Write what follows a key's colon, at this indent or, with None, between braces."""
    if not keys:
        return " null" if value is None else f" {scalar(value)}"
    if indent is None:
        return f" {json.dumps(_with_value(None, keys, value))}"
    return f"\n{' ' * (indent + 2)}{scalar(keys[0])}:{_nested(keys[1:], value, indent + 2)}"


def _write_if_right(path: Path, edited: str, expected: Mapping[str, Any], change: str) -> None:
    """Store the text only if it reads back as it should."""
    try:
        is_right = parse_yaml(edited, path) == expected
    except UserError:
        is_right = False
    if not is_right:
        raise UserError(f"{path}: {change} by hand; its layout is unusual.")
    target = path.resolve()
    mode = stat.S_IMODE(target.stat().st_mode)
    write_atomically(target, edited, mode)
    target.chmod(mode)  # the umask may have narrowed it


def scalar(text: str) -> str:
    """Quote the text unless YAML would read it back unchanged."""
    is_plain = re.fullmatch(r"[\w/][\w./-]*", text) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=False)
