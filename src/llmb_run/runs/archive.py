"""Reading the runs in an archive."""

import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import IO, BinaryIO, cast

import zstandard
from typing_extensions import TypedDict

from llmb_run.contract.errors import UserError, Warn, ignore
from llmb_run.contract.files import MAX_RECORD_BYTES, MB
from llmb_run.contract.paths import user_path
from llmb_run.contract.records.events import EVENTS_FILE
from llmb_run.contract.records.result import RESULT_FILE
from llmb_run.runs.record import RECORD_FILE
from llmb_run.runs.records import load_if_present
from llmb_run.runs.run import EXIT_FILE, STATE_FILE
from llmb_run.runs.store import Damage, Records, Store, is_job_file, with_results

DAMAGE_FILE = "damaged.json"
DAMAGE_SCHEMA_VERSION = 1
_RECORDS = (RECORD_FILE, STATE_FILE, EXIT_FILE, RESULT_FILE, DAMAGE_FILE)
# Each limit is a fixed allowance plus a multiple of the archive's size. Real runs stay far below.
_FREE_BYTES = 1024 * MB
_MAX_EXPANSION = 1000
_FREE_MEMBERS = 100_000
_MIN_BYTES_PER_MEMBER = 32
_MAX_HEADER_BYTES = MB


@contextmanager
def archived_records(archive: Path, warn: Warn) -> Iterator[Records]:
    """The runs in an archive. Their directories exist until the context ends."""
    with tempfile.TemporaryDirectory() as scratch:
        _unpack(user_path(archive), Path(scratch))
        records = with_results(Store(Path(scratch)).load(ignore), ignore)
        records = _with_left_out(records, archive, Path(scratch))
        damaged = [_named_in(archive, damage, scratch) for damage in records.damaged]
        for damage in damaged:
            warn(damage.message)
        yield replace(records, damaged=damaged)


class DamageFile(TypedDict):
    """The run directories that could not be read when the archive was made."""

    paths: list[str]


def _with_left_out(records: Records, archive: Path, scratch: Path) -> Records:
    """Add the runs that were damaged in the install, which the archive's files do not show."""
    try:
        stored = load_if_present(scratch / DAMAGE_FILE, DamageFile, "Make the archive again.")
    except UserError as error:
        raise UserError(str(error).replace(f"{scratch}/", f"{archive}:")) from None
    if stored is None:
        return records
    runs = {run.dir: run for run in records.runs}
    damaged = {damage.path: damage for damage in records.damaged}
    for name in stored["paths"]:
        path = scratch / "workloads" / name
        is_whole = path in runs and runs[path].result is not None
        if path not in damaged and not is_whole:
            message = f"Skipped {path}: it could not be read when it was archived. Repair it."
            damaged[path] = Damage(path, message, runs.pop(path, None))
    return Records(list(runs.values()), list(damaged.values()))


def _named_in(archive: Path, damage: Damage, scratch: str) -> Damage:
    """Rewrite the message to name the archive instead of the temporary folder."""
    message = damage.message.replace(f"{scratch}/workloads/", f"{archive}:")
    return replace(damage, message=f"{message} Do this in the install, then archive it again.")


class _BeyondLimit(Exception):
    """The archive exceeds a limit that real runs never reach. The message says why."""


class _CountingStream:
    """A stream that counts what is read from it, and can enforce a limit on that."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.position = 0
        self.last_allowed: int | None = None

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.position += len(data)
        if self.last_allowed is not None and self.position > self.last_allowed:
            raise _BeyondLimit(f"a member's header is larger than {_MAX_HEADER_BYTES // MB} MB")
        return data


def top_level_files(path: Path, names: Collection[str], max_bytes: int) -> dict[str, bytes]:
    """Return those of these files that are directly under the archive's root folder."""
    files = {}

    def read(tar: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        name = member.name.partition("/")[2]
        if name in names and member.isfile():
            if member.size > max_bytes:
                raise _BeyondLimit(f"{name} is larger than {max_bytes // MB:,} MB")
            source = tar.extractfile(member)
            assert source
            files[name] = source.read()

    _visit(user_path(path), read)
    return files


def _unpack(path: Path, scratch: Path) -> None:
    """Unpack an archive's records, and nothing else, into `scratch`."""
    _visit(path, lambda tar, member: _unpack_member(tar, member, scratch))


def _visit(path: Path, visit: Callable[[tarfile.TarFile, tarfile.TarInfo], None]) -> None:
    try:
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        with file:
            for tar, member in _members(file):
                visit(tar, member)
    except (zstandard.ZstdError, tarfile.TarError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a complete .tar.zst ({error}). Copy it again.") from None
    except _BeyondLimit as error:
        raise UserError(
            f"{path} is refused: {error}. If you trust it, unpack it into an install's `workloads`."
        ) from None


def _members(file: BinaryIO) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """Yield each member after checking its header against the limits, before reading its data."""
    file_size = os.fstat(file.fileno()).st_size
    packed = _CountingStream(file)
    unpacked = _CountingStream(zstandard.ZstdDecompressor().stream_reader(cast(BinaryIO, packed)))
    # tarfile reads an extended header whole, whatever its size.
    unpacked.last_allowed = _MAX_HEADER_BYTES
    count = 0
    total_size = 0
    with tarfile.open(fileobj=cast(BinaryIO, unpacked), mode="r|") as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            count += 1
            total_size += abs(member.size)
            if count > _FREE_MEMBERS + packed.position // _MIN_BYTES_PER_MEMBER:
                raise _BeyondLimit(f"it has over {_FREE_MEMBERS:,} members, nearly all empty")
            allowed_size = _FREE_BYTES + _MAX_EXPANSION * max(file_size, packed.position)
            if max(total_size, tar.offset) > allowed_size:
                raise _BeyondLimit(
                    f"with {member.name[:200]} it unpacks to over 1 GB and {_MAX_EXPANSION:,} "
                    "times its size"
                )
            unpacked.last_allowed = tar.offset + _MAX_HEADER_BYTES
            yield tar, member
        # tarfile takes the end of the data, or a garbled header, for the end of the archive.
        ending = tar.fileobj.read(tarfile.BLOCKSIZE)
        if count and ending != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is cut short")
        while unpacked.read(tarfile.RECORDSIZE):
            pass  # the checksum, if there is one, comes last


def _unpack_member(tar: tarfile.TarFile, member: tarfile.TarInfo, scratch: Path) -> None:
    copy = _place_of(member.name, scratch)
    if copy is None:
        return
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        _copy(tar, member, copy, scratch)
    except (IsADirectoryError, FileExistsError):
        raise tarfile.ReadError(f"it holds {member.name} twice") from None


def _copy(tar: tarfile.TarFile, member: tarfile.TarInfo, copy: Path, scratch: Path) -> None:
    """Where a member cannot be used, leave a file that shows its reader the same fault."""
    linked = _place_of(member.linkname, scratch) if member.islnk() else None
    if copy.name not in (*_RECORDS, EVENTS_FILE):
        copy.touch()  # it only shows that the folder had a job
    elif linked and linked != copy and linked.is_file():
        copy.hardlink_to(linked)
    elif not member.isfile():
        copy.mkdir()
    elif copy.name in _RECORDS and member.size > MAX_RECORD_BYTES:
        with copy.open("wb") as file:
            file.truncate(MAX_RECORD_BYTES + 1)  # a hole, which takes no space
    else:
        source = tar.extractfile(member)
        assert source
        with copy.open("wb") as file:
            shutil.copyfileobj(source, file)


def _place_of(name: str, scratch: Path) -> Path | None:
    """Where to unpack a member. None if it is not needed."""
    parts = PurePosixPath(name).parts
    if parts[1:] == (DAMAGE_FILE,):
        return scratch / DAMAGE_FILE
    if not _is_in_run_folder(parts):
        return None
    is_description = parts[-1].startswith("llmb-config_") and is_job_file(parts[-1])
    if is_description or parts[-1] in (*_RECORDS, EVENTS_FILE):
        return scratch.joinpath("workloads", *parts[1:])
    return None


def _is_in_run_folder(parts: Sequence[str]) -> bool:
    """Whether this is ROOT/WORKLOAD/experiments/NAME/NUMBER/FILE."""
    return len(parts) == 6 and ".." not in parts and parts[2] == "experiments"
