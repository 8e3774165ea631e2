"""Listing a data set's folder, finding each file's split, and describing which files are read.

The splits' keywords and separators are those of Hugging Face `datasets`, and a few more.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from llmb_run.contract.errors import UserError
from llmb_run.contract.text import first_few

# The maximum number of names on one line of a message or a plan.
_MAX_NAMES = 10
TRAIN = "train"
_KEYWORDS = {
    TRAIN: ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation", "holdout", "heldout"),
}
_SPLIT_OF = {
    keyword + ending: split
    for split, keywords in _KEYWORDS.items()
    for keyword in keywords
    for ending in ("", "set", "data")
}


@dataclass(frozen=True)
class FileChoice:
    """A folder's contents by relative path. A name that ends in / is a whole folder."""

    folder: str
    chosen: list[str]
    # The reason for each file that is not read.
    left_out: dict[str, str]

    @property
    def paths(self) -> list[Path]:
        """The full paths of the chosen files."""
        return [Path(self.folder, name) for name in self.chosen]

    def describe(self, limit: int | None = _MAX_NAMES) -> str:
        """Return a line of chosen files and a line per reason, each with up to `limit` names."""
        lines = [f"Data in {self.folder}:"]
        if self.chosen:
            lines.append(f"  Read: {_listed(self.chosen, limit)}")
        for reason in dict.fromkeys(self.left_out.values()):
            names = [name for name, why in self.left_out.items() if why == reason]
            lines.append(f"  Left out ({reason}): {_listed(names, limit)}")
        return "\n".join(lines)


def _listed(names: list[str], limit: int | None) -> str:
    return first_few([name if name.isprintable() else ascii(name) for name in names], limit=limit)


def contents(folder: Path) -> Iterator[tuple[str, str | None]]:
    """Yield the name of each file below a folder, in order, with any reason to skip it.

    Links to folders are followed, but no folder is listed twice.
    """
    linked = [folder.resolve()]

    def below(prefix: str) -> Iterator[tuple[str, str | None]]:
        try:
            entries = sorted(os.scandir(folder / prefix), key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(f"Cannot list {folder / prefix}: {error.strerror}.") from None
        for entry in entries:
            is_folder = os.path.isdir(entry)  # noqa: PTH112
            name = prefix + entry.name + "/" * is_folder
            if entry.name.startswith(".") or (is_folder and entry.name.startswith("__")):
                yield name, "hidden"
            elif not is_folder:
                yield name, None
            elif not entry.is_symlink():
                yield from below(name)
            else:
                target = Path(entry).resolve()
                if any(
                    target.is_relative_to(seen) or seen.is_relative_to(target) for seen in linked
                ):
                    yield name, "a link that would repeat files"
                else:
                    linked.append(target)
                    yield from below(name)

    return below("")


def splits_in(name: str) -> set[str]:
    """Return the splits named by words: one for `sft-val_01` or `ValSet`, none for `interval`."""
    return {_SPLIT_OF[word] for word in _words(name) if word in _SPLIT_OF}


def outside_training(files: Sequence[PurePath]) -> dict[PurePath, str]:
    """Return the relative paths that are not training data, each with the reason."""
    beside_train = {file.parent for file in files if TRAIN in splits_in(file.name)}
    named = {file: _splits_of(file, file.parent in beside_train) for file in files}
    # A file such as `train_val.jsonl` is used only if no file is named for training alone.
    training = (
        {file for file in files if named[file] == {TRAIN}}
        or {file for file in files if TRAIN in named[file]}
        or {file for file in files if not named[file]}
    )
    return {
        file: f"{min(splits - {TRAIN})} split" if splits else "not in the train split"
        for file, splits in named.items()
        if file not in training
    }


def _splits_of(file: PurePath, is_beside_train: bool) -> set[str]:
    """Return a file's splits. A held-out name wins, unless it is only a word below `train/`."""
    found: set[str] = set()
    is_below_train = False
    for depth, name in enumerate(file.parts, 1):
        splits = splits_in(name)
        if splits and TRAIN not in splits:
            if is_beside_train or not is_below_train or _is_bare(name):
                return splits
        # A folder such as `train_test_split` says nothing about the files in it.
        elif splits == {TRAIN} or (splits and depth == len(file.parts)):
            found = splits
            is_below_train = is_below_train or _is_bare(name)
    return found


def _is_bare(name: str) -> bool:
    """Whether a name consists only of a split and a shard number."""
    return all(word in _SPLIT_OF or word == "of" for word in _words(name.partition(".")[0]))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
