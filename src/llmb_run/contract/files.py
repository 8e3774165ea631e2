"""Reading and writing stored files.

They are only ever written by atomic rename or by append. They are read within limits, so that a
bad one cannot hang us or use up the memory.
"""

import itertools
import json
import math
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, BinaryIO

from llmb_run.contract.errors import LaterRelease, UserError
from llmb_run.contract.sharing import writing_in

MB = 1024 * 1024
MAX_RECORD_BYTES = 64 * MB
# The limit of pydantic's parser, which reads most records.
MAX_DEPTH = 200
TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
# Parsed, a value can take 80 times the bytes of its text.
MAX_VALUES = 4_000_000
Json = dict[str, Any]


class Unreadable(UserError):
    """The system would not let us read a file. Its content may be intact."""

    @classmethod
    def of(cls, path: Path | str, error: OSError) -> "Unreadable":
        return cls(f"{path} cannot be read ({error.strerror}). Check its owner and mode.")


def damaged(path: Path | str, problem: object) -> UserError:
    """The error for a stored file whose content cannot be used."""
    return UserError(f"{path} is damaged ({problem}). Restore it or remove it.")


def open_stored(path: Path | str) -> BinaryIO:
    """Open a regular file. FileNotFoundError if there is none, and UserError for other faults."""
    return os.fdopen(_open_regular(path)[0], "rb")


def read_stored_bytes(path: Path | str, max_bytes: int = MAX_RECORD_BYTES) -> bytes:
    """The content of a file of at most this size. Raises as `open_stored` does."""
    descriptor, size = _open_regular(path)
    try:
        if size > max_bytes:
            raise damaged(path, f"it is larger than {max_bytes // MB} MB")
        # A file object would take several times as long, which counts over thousands of runs.
        data = os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
        return data
    except OSError as error:
        raise Unreadable.of(path, error) from None
    finally:
        os.close(descriptor)


def has_too_many_values(data: bytes) -> bool:
    """Whether JSON text may hold more than MAX_VALUES. Commas and brackets in strings count."""
    return len(data) > MAX_VALUES and sum(map(data.count, b",[{")) > MAX_VALUES


def parse_json(data: bytes) -> Any:
    """Parse JSON. ValueError if it is not valid, or is beyond the limits."""
    if has_too_many_values(data):
        raise ValueError(f"it holds more than {MAX_VALUES:,} values")
    try:
        value = json.loads(data)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH and is_too_deep(value):
        raise ValueError(TOO_DEEP)
    return value


def is_too_deep(value: Any, max_depth: int = MAX_DEPTH) -> bool:
    """Whether lists and dicts are nested more than `max_depth` deep."""
    level = [value]
    for _ in range(max_depth):
        below: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                below += item.values()
            elif isinstance(item, list):
                below += item
        if not below:
            return False
        level = below
    return any(isinstance(item, dict | list) for item in level)


def _open_regular(path: Path | str) -> tuple[int, int]:
    """A descriptor and the file's size."""
    try:
        # Without O_NONBLOCK, opening a FIFO waits for a writer.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        if os.path.islink(path):  # noqa: PTH114  (a Path is slow to make)
            raise damaged(path, "it is a broken link") from None
        raise
    except OSError as error:
        raise Unreadable.of(path, error) from None
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise damaged(path, "it is not a regular file")
    return descriptor, status.st_size


def write_atomically(
    path: Path,
    text: str | Iterable[str],
    mode: int = 0o666,
    durable: bool = False,
    exact_mode: bool = False,
) -> None:
    """Replace a file, so that every node sees the old content or the new, even on a full disk.

    With `exact_mode`, the umask does not narrow the mode.
    """
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with os.fdopen(descriptor, "w", encoding="utf-8", errors="surrogateescape") as file:
            if exact_mode:
                draft.chmod(mode)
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


def forget_cached(descriptor: int) -> None:
    """On Linux, drop a file's clean pages from the cache, and start writing its dirty ones."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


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
