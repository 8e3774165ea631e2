"""An install's records and logs as one .tar.zst, and the runs in one."""

import fnmatch
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

import zstandard

from llmb_run.config.models import Warn
from llmb_run.contract.errors import UserError
from llmb_run.contract.events import EVENTS_FILE
from llmb_run.contract.result import RESULT_FILE
from llmb_run.contract.secrets import MASK, is_secret, scrubbed
from llmb_run.runs.run import RECORD_FILE, STATE_FILE, Run
from llmb_run.runs.store import Store

_RECORDS = (RECORD_FILE, STATE_FILE, RESULT_FILE, EVENTS_FILE)
_LEFT_OUT_FOLDERS = {"code", "checkpoints", "nsys_profile", "torch_profile", "pytorch_profile"}
_LEFT_OUT_OF_RUNS = {"model", "random_base", "examples"}
_LEFT_OUT_FILES = ("*.nsys-rep", "*_trace.json", "*.pt.trace.json", "*.tar.*")
_ASSIGNMENT = re.compile(
    r"""\b(?P<name>[A-Z][A-Z0-9_]*)(?P<sign>["']?(?:=|: +))"""
    r"""(?P<value>"[^"\n]*"|'[^'\n]*'|[^\s,"']+)"""
)


def write_archive(
    install: Path, target: Path, root: str, secret_names: Collection[str], secrets: Collection[str]
) -> int:
    """Pack an install's experiments under the folder `root`, and give the number of files."""
    try:
        file = target.open("xb")
    except FileExistsError:
        raise UserError(f"{target} exists already. Give another --output.") from None
    count = 0
    workloads = install / "workloads"
    try:
        with (
            file,
            zstandard.open(file, "wb") as stream,
            tarfile.open(fileobj=stream, mode="w|") as tar,
        ):
            for path in _archived(workloads):
                entry = tar.gettarinfo(path, f"{root}/{path.relative_to(workloads)}")
                if path == target or entry is None:
                    continue
                with tempfile.SpooledTemporaryFile(2**24) as copy:
                    if entry.isfile():
                        copy.writelines(_without_secrets(path, secret_names, secrets))
                        entry.size = copy.tell()
                        copy.seek(0)
                    tar.addfile(entry, copy if entry.isfile() else None)
                count += 1
    except BaseException:
        target.unlink()
        raise
    return count


def read_archive(path: Path, scratch: Path, warn: Warn) -> list[Run]:
    """Give an archive's runs. Only their records are unpacked, into `scratch`."""
    try:
        with zstandard.open(path, "rb") as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            last = None
            for last in tar:
                parts = PurePosixPath(last.name).parts
                if last.isfile() and _is_record(parts):
                    copy = scratch.joinpath("workloads", *parts[1:])
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    source = tar.extractfile(last)
                    assert source
                    with copy.open("wb") as file:
                        shutil.copyfileobj(source, file)
            # tarfile takes the end of the data for the end of the archive.
            if last and tar.fileobj.tell() < tar.offset + tarfile.BLOCKSIZE:
                raise tarfile.ReadError("it is cut short")
    except (zstandard.ZstdError, tarfile.TarError) as error:
        raise UserError(f"{path} is not a whole .tar.zst ({error}). Copy it again.") from None
    except (FileNotFoundError, IsADirectoryError) as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    return [run for run in Store(scratch).load(warn) if run.is_readable(warn)]


def _is_record(parts: Sequence[str]) -> bool:
    """Whether this is ROOT/WORKLOAD/experiments/NAME/NUMBER/FILE, for a file that we read."""
    return len(parts) == 6 and ".." not in parts and parts[-1] in _RECORDS


def _archived(workloads: Path) -> Iterator[Path]:
    for workload in sorted(workloads.glob("*/")):
        # Plain sbatch recipes write here.
        yield from sorted([*workload.glob("llmb-config_*.yaml"), *workload.glob("slurm-*.out")])
        for folder, folders, names in os.walk(workload / "experiments"):
            unwanted = _LEFT_OUT_FOLDERS | (_LEFT_OUT_OF_RUNS if RECORD_FILE in names else set())
            folders[:] = sorted(set(folders) - unwanted)
            links = [name for name in folders if Path(folder, name).is_symlink()]
            for name in sorted(names + links):
                if not any(fnmatch.fnmatch(name, pattern) for pattern in _LEFT_OUT_FILES):
                    yield Path(folder, name)


def _without_secrets(
    path: Path, names: Collection[str], values: Collection[str]
) -> Iterator[bytes]:
    """The file's content with these values masked.

    Assignments to secret names are masked too: a recipe may have logged one that we never knew.
    """

    def masked(found: re.Match[str]) -> str:
        if not is_secret(found["name"], names):
            return found[0]
        quote = found["value"][0] if found["value"][0] in "'\"" else ""
        return f"{found['name']}{found['sign']}{quote}{MASK}{quote}"

    with path.open("rb") as file:
        while block := b"".join(file.readlines(2**22)):
            text = scrubbed(block.decode(errors="surrogateescape"), values)
            yield _ASSIGNMENT.sub(masked, text).encode(errors="surrogateescape")
