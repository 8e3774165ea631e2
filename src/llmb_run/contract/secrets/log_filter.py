"""Copies a job's output to its log, with the secrets masked. A job's script runs it as a filter.

The arguments are the names of secret variables, in addition to those that look secret.
A node's own Python may run it, so it must work on Python 3.9.
"""

import codecs
import contextlib
import errno
import os
import re
import select
import sys
import time
from collections.abc import Collection, Iterator, Mapping

from llmb_run.contract.secrets.forms import TOKEN_PREFIXES, Span, hidden, looks_random
from llmb_run.contract.secrets.masking import secret_values, text_spans, value_spans

_READ_BYTES = 64 * 1024
# How long a line may stay unfinished before it is written anyway.
_PAUSE_S = 0.1
# How much of an unfinished line or key is remembered after it has been written.
_CONTEXT = 16 * 1024
# The start of a secret, as a killed program may leave it, is masked from this length on.
_TELLING_START = 12
_UNFINISHED_FORM = re.compile(
    rf"(?:(?<![A-Za-z0-9])(?:{'|'.join(map(re.escape, TOKEN_PREFIXES))})|://)\S*\Z"
)


class LogFilter:
    """Masks a stream of text, in whatever pieces it arrives."""

    def __init__(self, environment: Mapping[str, str], names: Collection[str]) -> None:
        self._names = names
        self._values = secret_values(environment, names)
        self._long_values = [value for value in self._values if _is_telling(value[:_TELLING_START])]
        # The first `_written` characters are there only to show what the rest means.
        self._text = ""
        self._written = 0

    @property
    def is_waiting(self) -> bool:
        """Whether some text is still buffered."""
        return len(self._text) > self._written

    def feed(self, text: str) -> str:
        """Add more text, and return the lines that are now complete."""
        self._text += text
        end = max(self._text.rfind("\n"), self._text.rfind("\r")) + 1
        if len(self._text) - end > _READ_BYTES:
            return self.pause()
        return self._give(end)

    def line(self, text: str) -> str:
        """Mask one whole line, which has no line break."""
        return self.feed(text + "\n").removesuffix("\n")

    def pause(self) -> str:
        """Return the unfinished line too, except for an end that may turn out to be a secret."""
        form = _UNFINISHED_FORM.search(self._text, max(len(self._text) - 2048, 0))
        return self._give(min(self._secret_start(), form.start() if form else len(self._text)))

    def finish(self) -> str:
        """Return everything that is still buffered."""
        return self._give(len(self._text))

    def _secret_start(self) -> int:
        """Return where a partial secret starts at the text's end, or else the text's length."""
        text = self._text
        starts = [len(text)]
        for value in self._values:
            start = text.find(value[0], max(len(text) - len(value), 0))
            while start >= 0 and not value.startswith(text[start:]):
                start = text.find(value[0], start + 1)
            if start >= 0:
                starts.append(start)
        return min(starts)

    def _cut_off_secrets(self, text: str) -> Iterator[Span]:
        """Find long secrets that were cut short, as by a kill or a truncated message."""
        for value in self._long_values:
            for found in re.finditer(re.escape(value[:_TELLING_START]), text):
                rest = text[found.start() : found.start() + len(value)]
                shared = next((i for i, char in enumerate(rest) if char != value[i]), len(rest))
                yield found.start(), found.start() + shared

    def _give(self, end: int) -> str:
        text, written = self._text, self._written
        if end <= written:
            return ""
        spans = [*text_spans(text, self._names), *value_spans(text, self._values)]
        spans += self._cut_off_secrets(text)
        inside = [
            (max(first, written) - written, min(last, end) - written) for first, last in spans
        ]
        kept = max(text.rfind("\n", 0, end), text.rfind("\r", 0, end)) + 1
        key = text.rfind("-----BEGIN", max(end - _CONTEXT, 0), end)
        if key >= 0 and "-----END" not in text[key:end]:
            kept = min(kept, key)
        kept = max(kept, end - _CONTEXT)
        self._text, self._written = text[kept:], end - kept
        return hidden(text[written:end], inside)


def _is_telling(start: str) -> bool:
    """A value that merely has a secret inside it may start as a URL or an option does."""
    return re.fullmatch(r"\w[\w-]+", start) is not None and looks_random(start, 6)


def copy(source: int, target: int, log_filter: LogFilter) -> None:
    """Copy from one descriptor to the other, until every writer has closed the first."""
    # Invalid UTF-8 and partial characters pass through unchanged.
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    due = None
    while True:
        if due is not None:
            wait_s = due - time.monotonic()
            if wait_s <= 0 or not select.select([source], [], [], wait_s)[0]:
                _write(target, log_filter.pause())
                due = None
        data = _read(source)
        text = log_filter.feed(decoder.decode(data, final=not data))
        _write(target, text)
        if not data:
            _write(target, log_filter.finish())
            return
        if not log_filter.is_waiting:
            due = None
        elif text or due is None:
            due = time.monotonic() + _PAUSE_S


def _read(source: int) -> bytes:
    try:
        return os.read(source, _READ_BYTES)
    except OSError as error:
        if error.errno == errno.EIO:  # how a terminal ends
            return b""
        raise


def _write(target: int, text: str) -> None:
    data = text.encode("utf-8", "surrogateescape")
    # If the disk is full, keep reading: a closed pipe would kill whatever prints next.
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(target, data) :]


if __name__ == "__main__":
    # Outlive a kill of the job's process group, to store what the job has printed until then.
    with contextlib.suppress(PermissionError):
        os.setsid()
    copy(0, 1, LogFilter(os.environ, sys.argv[1:]))
