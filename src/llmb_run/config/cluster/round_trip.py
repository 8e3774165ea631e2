"""Appending to a config's `workloads.installed` by a round trip through ruamel.yaml.

A round trip gives a whole file one indentation and spacing, and drops unused anchors. So only the
entry that changes makes the trip, and all other lines stay as they are.
"""

import io
from collections.abc import Sequence
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError as YAMLError
from ruamel.yaml.resolver import VersionedResolver

_USUAL_INDENT = 2


class _AsTyped(VersionedResolver):
    """Takes every scalar for text, so that `010`, `True` and `~` are written back as they were."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return super().resolve(kind, value, (False, False))


def with_installed(text: str, installed: Sequence[str], new: Sequence[str]) -> str:
    """The config's text, with `new` appended to the keys that are `installed`."""
    lines = text.removesuffix("\n").split("\n")
    config = _yaml().load(text)
    workloads = config.get("workloads")
    indent = workloads.lc.col if _is_block(workloads) else _USUAL_INDENT
    dash_offset = indent
    if _is_block(workloads) and _is_block(workloads.get("installed")):
        first_item = lines[workloads["installed"].lc.item(0)[0]]
        dash_offset = len(first_item) - len(first_item.lstrip()) - indent

    def round_trip(entry: list[str]) -> list[str]:
        yaml = _yaml()
        yaml.indent(mapping=indent, sequence=dash_offset + 2, offset=dash_offset)
        document = yaml.load("\n".join(entry) + "\n")
        _append(document, installed, new)
        edited = io.StringIO()
        yaml.dump(document, edited)
        return edited.getvalue().removesuffix("\n").split("\n")

    if not _is_block(config):
        lines = round_trip(lines)
    elif workloads is None:
        lines += round_trip(["workloads:"])
    elif _is_block(workloads) and "installed" in workloads:
        span = _span(workloads.lc.key("installed")[0], config, lines)
        lines[span] = round_trip(["workloads:", *lines[span]])[1:]
    else:
        span = _span(config.lc.key("workloads")[0], config, lines)
        lines[span] = round_trip(lines[span])
    return "\n".join(lines) + "\n"


def _yaml() -> YAML:
    yaml = YAML()
    yaml.Resolver = _AsTyped
    yaml.preserve_quotes = True
    yaml.width = 1_000_000  # never fold a line
    # The warning would quote the line, which may hold a secret.
    yaml.composer.warn_double_anchors = False
    return yaml


def _is_block(value: Any) -> bool:
    """Whether this is a mapping or list written on indented lines, not in brackets."""
    return isinstance(value, CommentedMap | CommentedSeq) and value.fa.flow_style() is False


def _span(start: int, config: Any, lines: list[str]) -> slice:
    """The lines from `start` up to the next key, less the comments and blank lines before that."""
    key_lines = [config.lc.key(key)[0] for key in config]
    if _is_block(workloads := config["workloads"]):
        key_lines += [workloads.lc.key(key)[0] for key in workloads]
    stop = min((line for line in key_lines if line > start), default=len(lines))
    while not lines[stop - 1].partition("#")[0].strip():
        stop -= 1
    return slice(start, stop)


def _append(document: Any, installed: Sequence[str], new: Sequence[str]) -> None:
    if not document.get("workloads") or isinstance(document["workloads"], str):
        document["workloads"] = CommentedMap()
    items = document["workloads"].get("installed")
    if not isinstance(items, CommentedSeq):
        document["workloads"]["installed"] = CommentedSeq([*installed, *new])
        return
    items.extend(new)
    # Between brackets, ruamel.yaml would drop the items' comments.
    if items.ca.items or items.ca.end:
        items.fa.set_block_style()
