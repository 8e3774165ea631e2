"""Masking the secrets in a run's files, and nothing else in them.

JSON and YAML are masked value by value. Keys and numbers stay, and so does a word that merely
equals a secret.
"""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import yaml

from llmb_run.contract.records.events import MAX_LINE_BYTES
from llmb_run.contract.secrets.forms import Span, merged
from llmb_run.contract.secrets.masking import (
    MASK,
    is_ordinary,
    is_secret_label,
    masked_value,
    scrubbed,
    text_spans,
    unmistakable,
    value_spans,
)
from llmb_run.runs.secrets.fingerprints import Fingerprint, secrets_in

_BLOCK_BYTES = 4 * 1024 * 1024
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# What is under these keys says which run it is, or is the name of a secret rather than its value.
_IDENTIFYING_KEYS = frozenset(
    {"id", "job_id", "earlier_job_ids", "batch", "tag", "user", "name", "workload", "model_name"}
    | {"model_size", "dtype", "gpu_type", "scheduler", "launcher_type", "framework", "state"}
    | {"event", "status", "severity", "part", "check", "unit", "better", "node", "nodes", "host"}
    | {"device", "device_name", "stand_ins", "flops_convention", "incidental_params", "secrets"}
)
_JSON_STRING = r'"(?:[^"\\\n]+(?![^"\\\n])|\\.)*"'
_JSON_TOKEN = re.compile(
    rf"(?P<key>{_JSON_STRING})\s*:\s*(?P<value>{_JSON_STRING}|-?\d[\d.eE+-]*)?"
    rf"|(?P<item>{_JSON_STRING})"
    # A string that was cut short by a kill, or text that is not JSON.
    r'|(?P<other>"[^\n]*|(?!true\b|false\b|null\b|NaN\b|Infinity\b)\b[^\W\d][^"\n]*)'
)


@dataclass(frozen=True)
class Scrubber:
    """Masks these values, what is given to these or other secret names, and known forms."""

    names: Collection[str] = ()
    values: Collection[str] = ()
    # These identify further secret values.
    fingerprints: Collection[Fingerprint] = ()

    def file(self, path: Path) -> Iterator[bytes]:
        """The file's content, masked as its format requires, in blocks of whole lines."""
        suffix = path.suffix.lower()
        mask = Scrubber.text
        if suffix in (".json", ".jsonl"):
            mask = Scrubber.json
        elif suffix in (".yaml", ".yml") and path.stat().st_size < _BLOCK_BYTES:
            mask = Scrubber.yaml
        with path.open("rb") as file:
            for block in _blocks(file):
                yield _encoded(mask(self._with_values_in(block), block))

    def overwrite(self, log: Path) -> None:
        """Put a star in place of each byte of a secret in a log.

        Nothing moves, so this needs no free space, and is safe during a read or a last write.
        """
        offset = 0
        with log.open("rb") as file:
            times = os.fstat(file.fileno())
            for block in _blocks(file):
                data = _encoded(block)
                hidden = _starred(block, self._with_values_in(block)._spans_in_log(block))
                if hidden != data:
                    with log.open("r+b") as target:
                        target.seek(offset)
                        target.write(hidden)
                    # `prune` reads a run's age from it. Only the owner may set it.
                    with contextlib.suppress(PermissionError):
                        os.utime(log, ns=(times.st_atime_ns, times.st_mtime_ns))
                offset += len(data)

    def text(self, text: str) -> str:
        """Mask free text, such as a log."""
        return scrubbed(text, self._with_values_in(text).values, self.names)

    def json(self, text: str) -> str:
        """Mask JSON or JSON lines, even if they are cut short. The layout stays."""
        key = ""

        def mask_token(token: re.Match[str]) -> str:
            nonlocal key
            if token["other"]:
                return self.text(token["other"])
            if token["key"]:
                key = token["key"][1:-1]
            written = token["value"] or token["item"]
            is_number = written and not written.startswith('"')
            if not written or (is_number and not is_secret_label(key, self.names)):
                return token[0]
            try:
                value = written if is_number else json.loads(written)
            except ValueError:
                return self.text(token[0])
            hidden = self._scalar(key, value, is_in_list=not token["key"])
            if hidden == value:
                return token[0]
            return token[0].removesuffix(written) + json.dumps(hidden)

        return _JSON_TOKEN.sub(mask_token, text)

    def yaml(self, text: str) -> str:
        """Mask YAML. A file with a secret is rewritten, without its comments."""
        try:
            events = list(yaml.parse(text, _LOADER))
        except (yaml.YAMLError, UnicodeError):
            return self.text(text)
        has_secret = any(self.text(comment) != comment for comment in re.findall("#.*", text))
        for key, scalar, is_in_list in _yaml_values(events):
            hidden = self._scalar(key, scalar.value, is_in_list)
            if hidden != scalar.value:
                has_secret = True
                scalar.value = hidden
                scalar.tag = None
                scalar.implicit = (True, True)  # quoted only if it has to be
        return yaml.emit(events, allow_unicode=True, width=_BLOCK_BYTES) if has_secret else text

    def _with_values_in(self, text: str) -> "Scrubber":
        """A scrubber with no fingerprints, but with the values of those that the text has."""
        if not self.fingerprints:
            return self
        values = {*self.values, *secrets_in(text, self.fingerprints)}
        return replace(self, values=values, fingerprints=())

    def _spans_in_log(self, text: str) -> Iterator[Span]:
        yield from text_spans(text, self.names)
        yield from value_spans(text, [value for value in self.values if not is_ordinary(value)])
        # Results are read from these logs, so a plain word or number stays in a line of figures.
        for start, end in value_spans(text, filter(is_ordinary, self.values)):
            before = text[max(start - 1000, 0) : start].rpartition("\n")[2]
            line = before + text[start : end + 1000].partition("\n")[0]
            if line.startswith("+") or not re.search(r"\d", line):
                yield start, end

    def _scalar(self, key: str, value: str, is_in_list: bool) -> str:
        if key in _IDENTIFYING_KEYS:
            return scrubbed(value, unmistakable(self.values) if key == "tag" else ())
        is_labelled = not is_in_list and is_secret_label(key, self.names)
        if is_labelled and value and masked_value(key, value, self.names) == MASK:
            return MASK
        if key.lower().endswith(("proxy", "image", "images", "url")) or key.isupper():
            value = masked_value(key, value)
        is_sentence = " " in value
        values = [secret for secret in self.values if is_sentence or not is_ordinary(secret)]
        return scrubbed(value, values, self.names)


def _blocks(file: BinaryIO) -> Iterator[str]:
    """The file in blocks that end with a line, unless that line is longer than any of ours."""
    while block := file.read(_BLOCK_BYTES):
        block += file.readline(MAX_LINE_BYTES)
        yield block.decode(errors="surrogateescape")


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _starred(text: str, spans: Iterator[Span]) -> bytes:
    pieces = []
    position = 0
    for start, end in merged(spans):
        pieces += [_encoded(text[position:start]), re.sub(rb".", b"*", _encoded(text[start:end]))]
        position = end
    return b"".join([*pieces, _encoded(text[position:])])


@dataclass
class _Collection:
    """An open mapping or list, while YAML's events are read."""

    is_list: bool
    # The key whose value comes next. A list has the key that it is under.
    key: str | None
    # In a mapping such as Kubernetes' `{name: HF_TOKEN, value: ...}`.
    name: str | None = None


def _yaml_values(events: list[yaml.Event]) -> Iterator[tuple[str, yaml.ScalarEvent, bool]]:
    """Each scalar that is not a key, with the key that it is under and whether it is in a list."""
    stack = [_Collection(is_list=True, key="")]
    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            stack.pop()
        if not isinstance(event, yaml.NodeEvent):
            continue
        parent = stack[-1]
        key = parent.key
        if not parent.is_list:
            parent.key = getattr(event, "value", "") if key is None else None
        if isinstance(event, yaml.SequenceStartEvent):
            stack.append(_Collection(is_list=True, key=key or ""))
        elif isinstance(event, yaml.MappingStartEvent):
            stack.append(_Collection(is_list=False, key=None))
        elif isinstance(event, yaml.ScalarEvent) and key is not None:
            if key == "name":
                parent.name = event.value
            elif key == "value" and parent.name:
                key = parent.name
            yield key, event, parent.is_list
