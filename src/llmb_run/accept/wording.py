"""Phrases that several kinds of finding share."""


def sentence(text: str) -> str:
    """The text on one line, with one full stop."""
    return " ".join(text.split()).rstrip(".") + "."
