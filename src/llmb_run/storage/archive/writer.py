"""Packing an install's records and logs as one .tar.zst."""

import fnmatch
import io
import os
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import zstandard

from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.files import folders_in, to_json
from llmb_run.runs.archive import DAMAGE_FILE, DAMAGE_SCHEMA_VERSION
from llmb_run.runs.artifacts import PRUNED_DIR
from llmb_run.runs.record import RECORD_FILE
from llmb_run.runs.secrets.fingerprints import FINGERPRINTS_FILE
from llmb_run.runs.secrets.scrubbing import Scrubber

_LEFT_OUT_FOLDERS = {"code", "checkpoints", "nsys_profile", "torch_profile", "pytorch_profile"}
_LEFT_OUT_OF_RUNS = {"model", "random_base", "examples", PRUNED_DIR}
_LEFT_OUT_FILES = (
    *("*.nsys-rep", "*_trace.json", "*.pt.trace.json", "*.tar.*"),
    f"*{FINGERPRINTS_FILE}*",
    "dataset_1000_1000_*.txt",  # the prompts that NVIDIA's cpu_overhead recipe generates
)


def write_archive(
    install: Path,
    target: Path,
    root: str,
    damaged: Sequence[Path],
    scrubber_for: Callable[[Path], Scrubber],
    warn: Warn,
) -> int:
    """Pack an install's experiments under the folder `root`, and return the number of files."""
    try:
        file = target.open("xb")
    except FileExistsError:
        raise UserError(f"{target} already exists. Choose another --output.") from None
    count = 0
    workloads = install / "workloads"

    def leave_out(error: OSError) -> None:
        warn(f"Left out {error.filename}: {error.strerror}.")

    try:
        with (
            file,
            zstandard.open(file, "wb") as stream,
            tarfile.open(fileobj=stream, mode="w|") as tar,
        ):
            for path in _archived(workloads, leave_out):
                name = f"{root}/{path.relative_to(workloads)}"
                try:
                    if path != target and _add(tar, path, name, scrubber_for(path)):
                        count += 1
                except (PermissionError, FileNotFoundError) as error:
                    leave_out(error)  # it is another user's, or a running job has removed it
            if damaged:
                _add_damage(tar, root, [str(path.relative_to(workloads)) for path in damaged])
    except BaseException:
        target.unlink()
        raise
    return count


def _add(tar: tarfile.TarFile, path: Path, name: str, scrubber: Scrubber) -> bool:
    """Add a file or a link. Return False for what tar cannot store, such as a socket."""
    entry = tar.gettarinfo(path, name)
    if entry is None:
        return False
    if not entry.isfile():
        tar.addfile(entry)
        return True
    with tempfile.SpooledTemporaryFile(2**24) as copy:
        copy.writelines(scrubber.file(path))
        entry.size = copy.tell()
        copy.seek(0)
        tar.addfile(entry, copy)
    return True


def _add_damage(tar: tarfile.TarFile, root: str, paths: Sequence[str]) -> None:
    """List the unreadable runs, so that the gate still sees them although they are left out."""
    content = to_json({"schema_version": DAMAGE_SCHEMA_VERSION, "paths": paths}).encode()
    entry = tarfile.TarInfo(f"{root}/{DAMAGE_FILE}")
    entry.size = len(content)
    tar.addfile(entry, io.BytesIO(content))


def _archived(workloads: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    for workload in folders_in(workloads):
        # Plain sbatch recipes write here.
        yield from sorted([*workload.glob("llmb-config_*.yaml"), *workload.glob("slurm-*.out")])
        if os.access(workload, os.X_OK) and not (workload / "experiments").exists():
            continue
        for folder, folders, names in os.walk(workload / "experiments", onerror=on_error):
            unwanted = _LEFT_OUT_FOLDERS | (_LEFT_OUT_OF_RUNS if RECORD_FILE in names else set())
            folders[:] = sorted(set(folders) - unwanted)
            links = [name for name in folders if Path(folder, name).is_symlink()]
            for name in sorted(names + links):
                if not any(fnmatch.fnmatch(name, pattern) for pattern in _LEFT_OUT_FILES):
                    yield Path(folder, name)
