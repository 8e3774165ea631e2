"""The paths that something refers to, directly or through links, adapters and other files."""

# Paths are strings here for speed: there are many for each of thousands of runs.
# ruff: noqa: PTH110, PTH112, PTH113, PTH120

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from llmb_run.contract.errors import SystemFailure, UserError, Warn
from llmb_run.runs.artifacts import RESULT_FOLDERS
from llmb_run.storage.prune.files import (
    ADAPTER_CONFIG,
    RUN_ID,
    entries_of,
    read_any_json,
    texts_if_referrer,
    texts_in,
)
from llmb_run.storage.prune.paths import PathFinder, Resolver

# The files of a model that may refer to others. Vocabularies are skipped: they have tokens like ../
_MODEL_FILES = ("config.json", "index.json")


@dataclass(frozen=True)
class Referrer:
    """A job, file or link that refers to paths."""

    # How to name it in a message.
    who: str
    # Where its relative paths start.
    base: str
    # The real path of its own folder. Its references into that folder do not count.
    home: str | None = None
    # Whether to follow the links in every folder that it refers to, or only in model folders.
    uses_folders: bool = True

    def owns(self, path: str) -> bool:
        return self.home is not None and f"{path}/".startswith(f"{self.home}/")


class References:
    """Collects references, and looks up who refers to a path."""

    def __init__(self, install: Path, variables: Mapping[str, str], warn: Warn) -> None:
        """`variables` are the config's environment variables, which a path may use."""
        self._warn = warn
        self._finder = PathFinder(install, variables)
        self._resolver = Resolver()
        self._install = str(install)
        self._workloads = f"{self.real(install)}/workloads/"
        # By real path: who refers to it, and who refers to something inside it.
        self._named: dict[str, str] = {}
        self._entered: dict[str, str] = {}
        # The strings already handled. Most lines are the same in every job's script.
        self._done: set[tuple[str, str, bool]] = set()
        self._followed: set[tuple[str, bool]] = set()
        self._files: set[str] = set()
        # Maps a run's id to a baseline that was made from it.
        self.run_ids: dict[str, str] = {}
        # A referrer that cannot be read, and so may refer to anything.
        self.unknown: str | None = None

    def real(self, path: Path) -> str:
        return self._resolver.resolve(str(path))[0]

    def who_names(self, path: Path, top: Path) -> str | None:
        """Return who refers to the path, to something inside it, or to a parent up to `top`."""
        real, highest = self.real(path), self.real(top)
        who = self._named.get(real) or self._entered.get(real)
        while not who and len(real) > len(highest):
            real = os.path.dirname(real)
            who = self._named.get(real)
        return who

    def add_texts(self, referrer: Referrer, texts: Iterable[str]) -> None:
        for text in texts:
            # A run's relative path can leave its own folder only through `..`.
            base = referrer.base if ".." in text or not referrer.home else self._install
            key = (text, base, referrer.uses_folders)
            if key in self._done:
                continue
            if run_id := RUN_ID.fullmatch(text):
                self.run_ids.setdefault(run_id[1], referrer.who)
                continue
            paths = set(self._finder.paths_in(text, base))
            if all([self._add_path(referrer, path) for path in paths]):  # noqa: C419  (all must run)
                self._done.add(key)

    def add_entry(self, entry: os.DirEntry[str], any_name: bool = False) -> None:
        """Add a link's target, and the paths in a baseline, job file, script or adapter."""
        if entry.is_symlink():
            self.add_link(entry.path)
        if not os.path.isdir(entry.path):
            self.add_file(entry.path, any_name)

    def add_link(self, path: str, home: str | None = None) -> None:
        who = f"the link {self.shown(path)}"
        self._add_path(Referrer(who, os.path.dirname(path), home, uses_folders=False), path)

    def add_file(self, path: str, any_name: bool = False) -> None:
        """Add a file's paths if it is a type of referrer, unless it has been read already."""
        if self.real(Path(path)) not in self._files:
            self.read_file(path, lambda file: texts_if_referrer(file, any_name))

    def read_file(self, path: str, read: Callable[[Path], Iterable[str]]) -> None:
        """Add the paths in the strings that `read` returns for this file."""
        self._files.add(self.real(Path(path)))
        with self.reading(path):
            self._add_file_texts(path, read(Path(path)))

    def _add_file_texts(self, path: str, texts: Iterable[str], home: str | None = None) -> None:
        texts = set(texts)
        for place in {path, self.real(Path(path))}:
            self.add_texts(Referrer(self.shown(path), os.path.dirname(place), home), texts)

    def add_result(self, folder: Path) -> None:
        """Add what a run's kept folder links to or is based on, at any depth."""
        home = self.real(folder)
        waiting = [str(folder)]
        while waiting:
            current = waiting.pop()
            if folder.name in RESULT_FOLDERS:
                with self.reading(current):
                    os.scandir(current).close()
            for entry in entries_of(current):
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                else:
                    self._add_part_of_model(entry, home)

    @contextlib.contextmanager
    def reading(self, path: Path | str) -> Iterator[None]:
        """If the referrer at this path cannot be read, assume that it refers to everything."""
        try:
            yield
        except FileNotFoundError:
            pass  # it has been deleted, so it refers to nothing
        except (UserError, OSError) as error:
            problem = SystemFailure.of(error) if isinstance(error, OSError) else error
            self._warn(f"{problem} Until it can be read, no model or checkpoint is pruned.")
            self.unknown = f"the unreadable {self.shown(path)}"

    def shown(self, path: Path | str) -> str:
        return str(path).removeprefix(f"{self._install}/")

    def _add_path(self, referrer: Referrer, path: str) -> bool:
        """Add a path. Return False if any part was skipped as the referrer's own."""
        real, links = self._resolver.resolve(path)
        places = [real]
        if links and not real.startswith(self._workloads):
            places += [self.real(Path(moved)) for moved in self._finder.moved_here(real)]
        foreign = [place for place in (*links, *places) if not referrer.owns(place)]
        for place in foreign:
            folder = place
            while (folder := os.path.dirname(folder)) not in self._entered:
                self._entered[folder] = referrer.who
            if place not in links:
                self._named.setdefault(place, referrer.who)
                self._follow(place, referrer)
        return len(foreign) == len(links) + len(places)

    def _follow(self, real: str, referrer: Referrer) -> None:
        """Add whatever the file or folder at this path refers to in turn."""
        key = (real, referrer.uses_folders)
        if key in self._followed:
            return
        self._followed.add(key)
        if os.path.isfile(real):
            self.add_file(real)
            return
        is_model = any(os.path.exists(f"{real}/{name}") for name in ("config.json", ADAPTER_CONFIG))
        if is_model or (referrer.uses_folders and real != "/"):
            for entry in entries_of(real):
                if is_model:
                    self._add_part_of_model(entry, None)
                elif entry.is_symlink():
                    self._add_path(replace(referrer, uses_folders=False), entry.path)

    def _add_part_of_model(self, entry: os.DirEntry[str], home: str | None) -> None:
        if entry.is_symlink():
            self.add_link(entry.path, home)
        if entry.name.endswith(_MODEL_FILES):
            # Only adapters are known to need another folder, so only their errors block pruning.
            on_error = contextlib.suppress(UserError, OSError)
            with self.reading(entry.path) if entry.name == ADAPTER_CONFIG else on_error:
                texts = texts_in(read_any_json(Path(entry.path)))
                self._add_file_texts(entry.path, (text for text in texts if "/" in text), home)
