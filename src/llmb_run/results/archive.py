"""Packing an install's records and logs as one .tar.zst."""

import fnmatch
import os
import re
import tarfile
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

import zstandard

from llmb_run.contract.errors import UserError
from llmb_run.contract.secrets import MASK, is_secret, scrubbed
from llmb_run.runs.record import RECORD_FILE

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
