"""Finding the paths that a string may refer to, however they are written.

An extra path only keeps a file, but a missed one deletes it. So every plausible reading counts.
"""

# Paths are strings here for speed: there are many for each of thousands of runs.
# ruff: noqa: PTH111, PTH115, PTH117, PTH118, PTH119, PTH120, PTH207

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote

# Stands for the value of a variable that is not set here.
_UNSET = "\x01"
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^{}]*)|[^{}]*)\})")
_MAX_NESTING = 3
_BRACE_LIST = re.compile(r"""\{[^{}/\s"]*(?:,|\.\.)[^{}/\s"]*\}""")
# Applied one after another, so that a path with spaces is tried whole before its parts.
_SPACE = re.compile(r"\s")
_SEPARATORS = (re.compile("[\n\"'`]"), re.compile("[,;:=]"), _SPACE, re.compile(r"[][(){}<>|&@#]"))
_MAX_SPACES = 6
_WILDCARD = re.compile(r"[*?[]")
_EXPERIMENT = re.compile(r".+_gpus\d+")
_RUN_NUMBER = re.compile(r"\d{4,}")
# Linux's own limits.
_MAX_PATH = 4096
_MAX_LINKS = 40


class PathFinder:
    """Interprets strings as paths, using one install's variables and folders."""

    def __init__(self, install: Path, variables: Mapping[str, str]) -> None:
        self._install = str(install)
        self._variables = {**os.environ, **variables, "LLMB_INSTALL": self._install}
        for name in ("PWD", "OLDPWD"):  # a job's values differ from ours
            self._variables.pop(name, None)
        self._experiments: dict[str, list[str]] = {}
        for folder in self._matches(self._install, "workloads/*/experiments/*_gpus[0-9]*"):
            self._experiments.setdefault(os.path.basename(folder), []).append(folder)

    def paths_in(self, text: str, base: str) -> Iterator[str]:
        """Yield absolute paths, existing or not. Relative ones start at `base` or the install."""
        readings = {text, _unescaped(text)}
        readings = {self._expanded(each, prefer) for each in readings for prefer in (False, True)}
        for word in {word for reading in readings for word in words_in(reading)}:
            places = [] if _UNSET in word else list(self._as_written(word, base))
            yield from places
            if "/" in word:
                is_found = any(os.path.lexists(os.path.dirname(place)) for place in places)
                yield from self.moved_here(word, is_found)

    def moved_here(self, path: str, is_found: bool = True) -> Iterator[str]:
        """Yield where a path leads if it was written for a container, or before the install moved.

        In both cases the start of a run's path changes, but its end does not.
        """
        parts = os.path.normpath(path).split("/")
        for index, part in enumerate(parts):
            before = parts[index - 1] if index else ""
            rest = parts[index + 1 :]
            for folder in self._experiments.get(part, []):
                yield from self._matches(folder, "/".join(rest).replace(_UNSET, "*"))
            if part == "experiments" and before and _UNSET not in "".join([before, *rest]):
                yield from self._matches(f"{self._install}/workloads", "/".join(parts[index - 1 :]))
            is_unplaced = not is_found and rest and not _EXPERIMENT.fullmatch(before)
            if is_unplaced and _RUN_NUMBER.fullmatch(part):
                pattern = f"workloads/*/experiments/*/{part}/{rest[0].replace(_UNSET, '*')}"
                yield from self._matches(self._install, pattern)

    def _as_written(self, word: str, base: str) -> Iterator[str]:
        with contextlib.suppress(ValueError):  # no user can have such a name
            word = os.path.expanduser(word)
        # A shell follows a link before `..`, and the config's reader does not.
        for path in {word, os.path.normpath(word)}:
            if os.path.isabs(path):
                yield from self._matches("/", path.lstrip("/"))
            elif not _WILDCARD.search(path.partition("/")[0]):
                for start in {base, self._install}:
                    yield from self._matches(start, path)

    def _matches(self, folder: str, pattern: str) -> Iterator[str]:
        path = os.path.join(folder, pattern)
        yield path
        if _WILDCARD.search(pattern):
            is_deep = path.startswith(f"{self._install}/")  # elsewhere, `**` could take hours
            with contextlib.suppress(ValueError):
                yield from glob.glob(os.path.join(glob.escape(folder), pattern), recursive=is_deep)

    def _expanded(self, text: str, prefer_defaults: bool) -> str:
        def value_of(found: re.Match[str]) -> str:
            value = self._variables.get(found[1] or found[2], _UNSET)
            return found[3] or value if prefer_defaults else value

        for _ in range(_MAX_NESTING):
            text = _VARIABLE.sub(value_of, text)
        return text


class Resolver:
    """Resolves links as `realpath` does, and also reports which links a path depends on."""

    def __init__(self) -> None:
        self._targets: dict[str, str | None] = {}

    def resolve(self, path: str) -> tuple[str, list[str]]:
        """Return the real path, and the real path of each link on the way to it."""
        real = ""
        links: list[str] = []
        waiting = path.split("/")[::-1]
        while waiting and len(links) < _MAX_LINKS:
            part = waiting.pop()
            if part == "..":
                real = real.rpartition("/")[0]
            elif part not in ("", "."):
                step = f"{real}/{part}"
                if target := self._target_of(step):
                    links.append(step)
                    waiting += target.split("/")[::-1]
                    real = "" if target.startswith("/") else real
                else:
                    real = step
        return real or "/", links

    def _target_of(self, path: str) -> str | None:
        if path not in self._targets:
            try:
                self._targets[path] = os.readlink(path)
            except (OSError, ValueError):
                self._targets[path] = None
        return self._targets[path]


def words_in(text: str) -> set[str]:
    """Return the text itself, and each part of it that may be a path."""
    pieces = {text.replace("\0", "\n").strip()}
    words = set(pieces)
    for separator in _SEPARATORS:
        if separator is _SPACE:
            words.update(span for piece in pieces for span in _spans_with_spaces(piece))
        pieces = {part.strip() for piece in pieces for part in separator.split(piece)}
        pieces = {piece for piece in pieces if "/" in piece}
        words |= pieces
    # A sentence may end with a path.
    words |= {word[:-1] for word in pieces if re.search(r"\w\.$", word)}
    return {word for word in words if 0 < len(word) < _MAX_PATH}


def _spans_with_spaces(text: str) -> Iterator[str]:
    """Yield the possible extents of an unquoted path that contains spaces."""
    parts = text.split(" ")
    for start, part in enumerate(parts):
        if "/" in part:
            for end in range(start + 1, min(start + _MAX_SPACES + 1, len(parts))):
                yield " ".join(parts[start : end + 1])


def _unescaped(text: str) -> str:
    """Remove JSON, URL and shell escapes, and turn a list in braces into a wildcard."""
    text = re.sub(r"\\+u([0-9a-fA-F]{4})", lambda found: chr(int(found[1], 16)), text)
    text = re.sub(r"\\+[nt]", "\n", text)
    text = unquote(text.replace("file://localhost", "file://"))
    return _BRACE_LIST.sub("*", re.sub(r"""[\\"']""", "", text))
