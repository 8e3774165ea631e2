"""Adding to a cluster_config.yaml without touching the user's edits."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from llmb_run.config.yamlfile import Items, Section, read_text, read_yaml
from llmb_run.contract.errors import UserError
from llmb_run.contract.files import write_atomically

_PRIVATE = 0o600


def add_installed(path: Path, keys: Sequence[str]) -> None:
    """Edits the text, so that comments and order stay. The result is read back before it counts."""
    data, lines = read_yaml(path), read_text(path).rstrip("\n").split("\n")
    section = data.get("workloads") or Section()
    before = section.get("installed") or []
    new = [key for key in keys if key not in before]
    if not new:
        return
    draft = path.with_name(f".{path.name}.draft")
    write_atomically(
        draft, "\n".join(_with_items(lines, data, [_scalar(key) for key in new])) + "\n", _PRIVATE
    )
    try:
        expected = {**data, "workloads": {**section, "installed": [*before, *new]}}
        if _read_or_none(draft) != expected:
            raise UserError(
                f"{path}: add {', '.join(new)} to workloads.installed by hand; its layout is "
                "unusual."
            )
        draft.replace(path.resolve())
    finally:
        draft.unlink(missing_ok=True)


def _with_items(lines: list[str], data: Section, items: list[str]) -> list[str]:
    section = data.get("workloads")
    if not section:
        at = data.lines.get("workloads", len(lines) + 1) - 1
        return [
            *lines[:at],
            "workloads:",
            "  installed:",
            *(f"    - {item}" for item in items),
            *lines[at + 1 :],
        ]
    if "installed" not in section:
        at = section.line - 1
        return [*lines[:at], f"{_indent(lines[at])}installed: [{', '.join(items)}]", *lines[at:]]
    listed, at = section["installed"], section.lines["installed"] - 1
    last = listed.lines[len(listed) - 1] - 1 if isinstance(listed, Items) and listed else at
    if last > at and lines[last].lstrip().startswith("- "):
        return [
            *lines[: last + 1],
            *(f"{_indent(lines[last])}- {item}" for item in items),
            *lines[last + 1 :],
        ]
    if listed is None:
        return [
            *lines[: at + 1],
            *(f"{_indent(lines[at])}  - {item}" for item in items),
            *lines[at + 1 :],
        ]
    added = ", " * bool(listed) + ", ".join(items)
    return [
        *lines[:last],
        re.sub(r",?\s*\]", lambda _: added + "]", lines[last], count=1),
        *lines[last + 1 :],
    ]


def _read_or_none(path: Path) -> Section | None:
    try:
        return read_yaml(path)
    except UserError:
        return None


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _scalar(value: object) -> str:
    text = str(value)
    is_plain = re.fullmatch(r"[\w/][\w./-]*", text) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=False)
