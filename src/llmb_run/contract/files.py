"""Reading and writing records. They are only ever written by atomic rename or by append."""

import itertools
import json
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from llmb_run.contract.errors import LaterRelease
from llmb_run.contract.reading import MAX_RECORD_BYTES, damaged, parse_json, read_stored_bytes
from llmb_run.contract.sharing import writing_in

Json = dict[str, Any]


def write_atomically(
    path: Path, text: str | Iterable[str], mode: int = 0o666, durable: bool = False
) -> None:
    """Replace a file, so that every node sees the old content or the new, even on a full disk."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with os.fdopen(descriptor, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.writelines([text] if isinstance(text, str) else text)
            # Closing is enough for a shared file system. But a crash must not cost an old record.
            if durable or path.exists():
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        if draft.exists():
            draft.unlink()


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty draft folder to fill, and then rename it to `folder` atomically.

    If another process makes the same folder first, its copy stays.
    """
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    try:
        yield draft
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_output_file(path: Path, text: str) -> None:
    """Write a file that the user has named, creating its folder if needed."""
    if path.exists() and not path.is_file():  # such as /dev/stdout, which a rename would replace
        path.write_text(text, "utf-8")
    else:
        with writing_in(path.resolve().parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path.resolve(), text)


def folders_in(parent: Path) -> list[Path]:
    """A folder's subfolders, by name. On Python 3.10, `glob("*/")` would give its files too."""
    # `Path.is_dir` raises for a link into a place that this user may not enter.
    return sorted(filter(os.path.isdir, parent.glob("*")))


def aside_name(path: Path) -> Path:
    """A free name under which to keep a file that is about to be replaced."""
    names = (path.with_name(f"{path.name}.replaced-{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def set_aside(path: Path) -> Path:
    """Rename a file that is about to be replaced, and return its new name."""
    return path.rename(aside_name(path))


def append_line(path: Path, line: str) -> None:
    """Append one line, first closing any that a killed writer left unfinished."""
    with path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                line = "\n" + line
        file.write(line.encode() + b"\n")


def to_json(value: Any, indent: int | None = None) -> str:
    """Write values and dataclasses as strict JSON.

    NaN and infinity, which other parsers reject, become null.
    """
    return json.dumps(plain(value), indent=indent)


def write_json(path: Path, value: Json, durable: bool = False) -> None:
    """Store a record as indented JSON, atomically."""
    write_atomically(path, to_json(value, indent=2) + "\n", durable=durable)


def read_json(
    path: Path | str,
    schema_version: int,
    parse: Callable[[bytes], Any] = parse_json,
    max_bytes: int = MAX_RECORD_BYTES,
) -> Json:
    """Read a stored record.

    Raises FileNotFoundError if there is none, LaterRelease for a higher version, and UserError
    for anything else that is wrong.
    """
    try:
        value = parse(read_stored_bytes(path, max_bytes))
    except ValueError as error:
        raise damaged(path, error) from None
    if not isinstance(value, dict) or type(value.get("schema_version")) is not int:
        raise damaged(path, "no schema_version")
    if value["schema_version"] > schema_version:
        raise LaterRelease.of(path)
    return value


def plain(value: Any) -> Any:
    """A value in JSON's own types: dataclasses become dicts, and paths become text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if is_dataclass(value):
        return {name: plain(getattr(value, name)) for name in value.__dataclass_fields__}
    if isinstance(value, Path):
        return str(value)
    return value
