"""Phrases that several kinds of finding share."""

from collections.abc import Iterable

from llmb_run.acceptance.hostlist import compress

_LONGEST_LIST = 120


def some_nodes(nodes: Iterable[str]) -> str:
    """The nodes as a list that fits in a sentence."""
    names = set(nodes)
    text = compress(names)
    if len(text) <= _LONGEST_LIST:
        return text
    return f"{len(names)} nodes ({text[:_LONGEST_LIST].rpartition(',')[0]},...)"


def sentence(text: str) -> str:
    """The text on one line, with one full stop."""
    return " ".join(text.split()).rstrip(".") + "."
