"""Slurm's lists of node names, such as `gpu[001-004,007],login`."""

import itertools
import math
import re
from collections.abc import Iterable

from llmb_run.contract.errors import UserError

MAX_NODES = 100_000
_ITEM = r"(?:[^\s,\[\]]|\[\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*\])+"
_MAX_LIST_CHARS = 120


def expand(text: str) -> list[str]:
    """Return the names in a node list, in order and without duplicates."""
    if re.sub(_ITEM, "", text).replace(",", "").strip():
        raise _invalid_list(text)
    names: list[str] = []
    for item in re.findall(_ITEM, text):
        # The pieces alternate between plain text and the contents of brackets.
        pieces = re.split(r"[\[\]]", item)
        spans = [_spans(piece, text) for piece in pieces[1::2]]
        count = math.prod(sum(len(span) for span, _ in bracket) for bracket in spans)
        if len(names) + count > MAX_NODES:
            raise UserError(f"A node list is limited to {MAX_NODES:,} nodes. Check its ranges.")
        choices = [[piece] for piece in pieces]
        choices[1::2] = [
            [f"{number:0{width}}" for span, width in bracket for number in span]
            for bracket in spans
        ]
        names += map("".join, itertools.product(*choices))
    return list(dict.fromkeys(names))


def compress(names: Iterable[str]) -> str:
    """Return these names as a compact node list, which `expand` and Slurm can read."""
    # The runs of consecutive numbers, as digit strings, by prefix.
    runs: dict[str, list[list[str]]] = {}
    items = []
    for name in in_order(set(names)):
        numbered = re.fullmatch(r"(.*?)(\d{1,9})", name)
        if not numbered:
            items.append(name)
            continue
        prefix, digits = numbered.groups()
        known = runs.setdefault(prefix, [])
        if known and digits == f"{int(known[-1][-1]) + 1:0{len(known[-1][0])}}":
            known[-1].append(digits)
        else:
            known.append([digits])
    for prefix, known in runs.items():
        spans = ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in known)
        items.append(prefix + spans if spans.isdecimal() else f"{prefix}[{spans}]")
    return ",".join(items)


def in_order(names: Iterable[str]) -> list[str]:
    """Sort in natural order, with n2 before n10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))


def _spans(inside: str, text: str) -> list[tuple[range, int]]:
    """Return each range in a bracket, with its zero-padded width."""
    spans = []
    for span in inside.split(","):
        first, _, last = span.partition("-")
        if int(last or first) < int(first):
            raise _invalid_list(text)
        spans.append((range(int(first), int(last or first) + 1), len(first)))
    return spans


def _invalid_list(text: str) -> UserError:
    return UserError(f"'{text[:200]}' is not a valid node list. Example: n1,gpu[01-16].")


def some_nodes(nodes: Iterable[str]) -> str:
    """Return the nodes as a list that is short enough for a message."""
    names = set(nodes)
    text = compress(names)
    if len(text) <= _MAX_LIST_CHARS:
        return text
    return f"{len(names)} nodes ({text[:_MAX_LIST_CHARS].rpartition(',')[0]},...)"
