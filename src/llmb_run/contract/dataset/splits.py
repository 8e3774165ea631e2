"""Which split a file belongs to, by its name and those of its folders.

The keywords and their separators are those of Hugging Face `datasets`, and a few more.
"""

import re
from collections.abc import Sequence
from pathlib import PurePath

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
