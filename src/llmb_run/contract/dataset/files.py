"""Choosing a data set's files, checking their formats, and reading those that are text."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import TextIO

from llmb_run.contract.dataset.folders import (
    TRAIN,
    FileChoice,
    contents,
    outside_training,
    splits_in,
)
from llmb_run.contract.dataset.layouts import read_conversation
from llmb_run.contract.dataset.rows import MAX_ROW, BadRow, Row, json_rows, table_rows
from llmb_run.contract.errors import UserError
from llmb_run.contract.text import open_text

FORMATS = "JSONL, a JSON list, CSV, TSV or Parquet"
# Chess games. A fine-tune that does not read conversations prefers these to any other file.
GAMES = ".pgn"

_TABLE_SUFFIXES = (".csv", ".tsv")
# If files differ only in these suffixes, the one whose suffix comes first here is read.
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", *_TABLE_SUFFIXES, ".gz")
# LLaMA-Factory and datasets keep these beside the data.
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "config.json")
_OPENING_CHARACTERS = 4096
_HEAD_BYTES = 64
_PARQUET = b"PAR1"
_GZIP = b"\x1f\x8b"
_UNPACK = "Unpack it"
# For each unsupported format: its first bytes, its name, and what to do.
_OTHER_FORMATS: list[tuple[bytes | tuple[bytes, ...], str, str]] = [
    (b"PK\x03\x04", "a spreadsheet or a zip archive", 'Save it as "CSV UTF-8", or unpack it'),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook", 'Save it as "CSV UTF-8"'),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (b"\xfd7zXZ", "compressed with xz", _UNPACK),
    (b"BZh9", "compressed with bzip2", _UNPACK),
    (b"7z\xbc\xaf", "a 7z archive", _UNPACK),
    (_GZIP, "compressed with gzip", "End its name in .gz"),
    (_PARQUET, "Parquet", "End its name in .parquet"),
    ((b"ARROW1", b"\xff\xff\xff\xff"), "an Arrow file", "Give the folder that save_to_disk wrote"),
    ((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a pickle", f"Save it as {FORMATS}"),
    (b"SQLite format 3", "an SQLite database", f"Export it as {FORMATS}"),
    (b"%PDF-", "a PDF", f"Give {FORMATS}"),
    (b"MMIDIDX", "a Megatron index, which is for pretraining", f"Give {FORMATS}"),
    (b"version https://git-lfs", "a Git LFS pointer, not the data", "Run `git lfs pull`"),
    ((b"<!DOCTYPE", b"<!doctype", b"<html"), "a web page", "Download the raw file"),
]


def _is_saved_split(path: Path) -> bool:
    """Whether this is a folder that `save_to_disk` wrote for one split."""
    return (path / "state.json").exists() and any(path.glob("*.arrow"))


def is_parquet(path: Path) -> bool:
    """Return whether the file is read as Parquet."""
    return path.suffix.lower() == ".parquet"


def data_files(path: Path) -> list[Path]:
    """Return the file itself, or the training files of a folder."""
    return choose_files(path).paths if path.is_dir() else [path]


def choose_files(folder: Path, own_suffix: str | None = None) -> FileChoice:
    """Choose a folder's training files. If some end in `own_suffix`, only those are data."""
    if _is_saved_split(folder):
        return FileChoice(str(folder), ["./"], {})
    if (folder / "dataset_dict.json").exists():
        reasons = _saved_splits(folder / "dataset_dict.json")
    else:
        reasons = _loose_files(folder, own_suffix)
    chosen = [name for name, reason in reasons.items() if not reason]
    choice = FileChoice(str(folder), chosen, {name: why for name, why in reasons.items() if why})
    if not chosen:
        listing = f"\n{choice.describe()}\n" if reasons else " "
        raise UserError(
            f"{folder} has no training data in {FORMATS}.{listing}To train on a file or a folder "
            "that is left out, or is elsewhere, set `dataset` to its path."
        )
    return choice


def _saved_splits(index: Path) -> dict[str, str | None]:
    """Return the splits of a saved DatasetDict, each with any reason to leave it out."""
    try:
        names = [str(name) for name in json.loads(index.read_bytes())["splits"]]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise UserError(f"{index} does not list its splits. Save the data set again.") from None
    is_alone = len(names) == 1 and splits_in(names[0]) <= {TRAIN}
    return {
        f"{name}/": None if name == TRAIN or is_alone else "not the train split" for name in names
    }


def _loose_files(folder: Path, own_suffix: str | None) -> dict[str, str | None]:
    """Return all files in a folder, each with any reason to leave it out."""
    reasons = dict(contents(folder))

    def remaining() -> list[str]:
        return [name for name, reason in reasons.items() if not reason]

    has_own = own_suffix and any(name.lower().endswith(own_suffix) for name in remaining())
    suffixes = (own_suffix,) if own_suffix and has_own else _SUFFIXES
    for name in remaining():
        if not name.lower().endswith(suffixes) or name.lower().endswith(".tar.gz"):
            reasons[name] = "another format"
        elif PurePath(name).name in _NOT_DATA:
            reasons[name] = "metadata"
    # If every file is a single object, each file is one row and none is metadata.
    if len(metadata := [n for n in remaining() if _is_metadata(folder / n)]) < len(remaining()):
        reasons |= dict.fromkeys(metadata, "metadata")
    outside = outside_training([PurePath(name) for name in remaining()])
    reasons |= {str(file): reason for file, reason in outside.items()}
    # A spreadsheet kept beside its converted copy must not double the data.
    first_of: dict[str, str] = {}
    for name in sorted(remaining(), key=_preference):
        if first_of.setdefault(_stem_and_suffix(name)[0], name) != name:
            reasons[name] = "another form of a file that is read"
    return reasons


def _stem_and_suffix(name: str) -> tuple[str, str]:
    plain = name[: -len(".gz")] if name.lower().endswith(".gz") else name
    suffix = PurePath(plain).suffix.lower()
    return (plain[: -len(suffix)], suffix) if suffix in _SUFFIXES else (plain, ".gz")


def _preference(name: str) -> tuple[int, int]:
    return _SUFFIXES.index(_stem_and_suffix(name)[1]), len(name)


def _is_metadata(path: Path) -> bool:
    """Whether a file is a single JSON object that is not an example, like `training_args.json`."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    try:
        with _open(path) as file:
            if not file.read(_OPENING_CHARACTERS).lstrip().startswith("{"):
                return False
            file.seek(0)
            fields = json.loads(file.read(MAX_ROW), strict=False)
    except (OSError, ValueError, RecursionError):
        return False  # it has more rows, or the reader will report the error
    try:
        read_conversation(fields)
    except BadRow:
        return "input_ids" not in fields
    return False


def check_format(path: Path) -> None:
    """Raise UserError if a file's first bytes show an unsupported format. Pipes are skipped."""
    if not path.is_file():
        return
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    promised = {".parquet": _PARQUET, ".gz": _GZIP}.get(path.suffix.lower())
    if promised and head.startswith(promised):
        return
    for start, kind, advice in _OTHER_FORMATS:
        if head.startswith(start):
            raise UserError(f"{path} is {kind}. {advice}.")
    if promised:
        raise UserError(
            f"{path} is not a {path.suffix} file, despite its name. Rename it, or download it "
            "again."
        )


def text_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of a JSON or CSV file, which may be gzipped."""
    try:
        with _open(path) as file:
            # Pass on the text that was already read, since a pipe cannot be rewound.
            opening = file.read(_OPENING_CHARACTERS)
            read = table_rows if _holds_table(path, opening) else json_rows
            yield from read(path, opening, file)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"{path} is damaged or truncated ({error}). Save it again.") from None


def _open(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig", errors="surrogateescape")
    return open_text(path, errors="surrogateescape")


def _is_table(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_TABLE_SUFFIXES)


def _holds_table(path: Path, opening: str) -> bool:
    if re.match(r"\s*(\[\s*)?\{", opening):
        return False
    # Excel gives tab-separated files this suffix.
    is_excel_text = path.suffix.lower() == ".txt" and "\t" in opening.partition("\n")[0]
    return _is_table(path) or is_excel_text
