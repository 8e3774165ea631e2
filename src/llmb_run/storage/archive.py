"""Packing an install's records and logs as one .tar.zst, with their secrets masked."""

import fnmatch
import io
import os
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path

import zstandard

from llmb_run import __version__
from llmb_run.config.cluster.layers import known_secrets
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.files import folders_in, to_json
from llmb_run.contract.paths import format_by_ending, user_path
from llmb_run.contract.secrets.masking import is_ordinary
from llmb_run.jobs.tracking import current_records
from llmb_run.recipes.llmb_config import release_version
from llmb_run.runs.archive import DAMAGE_FILE, DAMAGE_SCHEMA_VERSION
from llmb_run.runs.artifacts import PRUNED_DIR
from llmb_run.runs.record import RECORD_FILE
from llmb_run.runs.run import Run
from llmb_run.runs.secrets.fingerprints import FINGERPRINTS_FILE, Fingerprint, read_fingerprints
from llmb_run.runs.secrets.run_secrets import scrubber_of
from llmb_run.runs.secrets.scrubbing import Scrubber
from llmb_run.runs.store import Store
from llmb_run.storage.prune.referrers import remember

_LEFT_OUT_FOLDERS = {"code", "checkpoints", "nsys_profile", "torch_profile", "pytorch_profile"}
_LEFT_OUT_OF_RUNS = {"model", "random_base", "examples", PRUNED_DIR}
_LEFT_OUT_FILES = (
    *("*.nsys-rep", "*_trace.json", "*.pt.trace.json", "*.tar.*"),
    f"*{FINGERPRINTS_FILE}*",
    "dataset_1000_1000_*.txt",  # the prompts that NVIDIA's cpu_overhead recipe generates
)


def make_archive(cluster: Cluster, output: Path | None, warn: Warn) -> tuple[Path, int]:
    """Write an archive to this file or folder, and return its path and its number of files."""
    config = cluster.config
    records = current_records(cluster, warn)
    runs = records.runs
    if not any(config.llmb_install.glob("workloads/*/experiments/*")):
        raise UserError(f"There are no runs in {config.llmb_install} to archive.")
    if unfinished := [run for run in runs if not run.status.ended]:
        warn(f"{len(unfinished)} job(s) have not ended, and are archived in their current state.")

    stamp = datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%SZ")
    target = user_path(output or config.llmb_install).absolute()
    if target.is_dir():
        target /= f"llmb-archive_{release_version(config.llmb_repo) or __version__}_{stamp}.tar.zst"
    else:
        format_by_ending(target, dict.fromkeys((".zst", ".tzst", "")), ", as in runs.tar.zst")
    target.parent.mkdir(parents=True, exist_ok=True)
    root = f"llmb-archive-{stamp}"
    damaged = [damage.path for damage in records.damaged]
    count = _write_archive(
        config.llmb_install, target, root, damaged, scrubbers(cluster, runs, warn), warn
    )
    remember(Store(config.llmb_install), "baseline", target, warn)
    return target, count


def scrubbers(cluster: Cluster, runs: Sequence[Run], warn: Warn) -> Callable[[Path], Scrubber]:
    """Return a function that gives the scrubber for each file."""
    names = cluster.config.secrets
    values = known_secrets(cluster)
    # A run's record may name secrets that the config no longer lists. Not every such variable has a
    # secret value now: it may be a path, or a URL that had a password in it when the job ran.
    recorded_names = {name for run in runs for name in run.record.secrets}
    for value in known_secrets(cluster, recorded_names):
        if not is_ordinary(value) and "/" not in value:
            values.add(value)
    fingerprints: dict[Path, set[Fingerprint]] = defaultdict(set)
    store = Store(cluster.config.llmb_install)
    for run in runs:
        own = scrubber_of(run, names)
        values.update(own.values)
        try:
            read_fingerprints(run.dir)
        except UserError as error:
            if not run.status.ended:
                raise UserError(
                    f"The secrets of job {run.record.job_id} cannot be masked in its logs: {error} "
                    "Wait until the job has ended, or ask its owner to make the archive."
                ) from None
            warn(f"Job {run.record.job_id} may have unmasked secrets outside its logs: {error}")
        fingerprints[run.dir].update(own.fingerprints)
        if not run.native:  # it may write anywhere in its workload's folder
            fingerprints[store.workload_dir(run.record.workload)].update(own.fingerprints)

    def scrubber_for(path: Path) -> Scrubber:
        nearest = next((folder for folder in path.parents if folder in fingerprints), None)
        return Scrubber(names, values, fingerprints[nearest] if nearest else ())

    return scrubber_for


def _write_archive(
    install: Path,
    target: Path,
    root: str,
    damaged: Sequence[Path],
    scrubber_for: Callable[[Path], Scrubber],
    warn: Warn,
) -> int:
    """Pack an install's experiments under the folder `root`, and return the number of files."""
    count = 0
    workloads = install / "workloads"

    def leave_out(error: OSError) -> None:
        warn(f"Left out {error.filename}: {error.strerror}.")

    with new_archive(target, "--output") as tar:
        for path in _archived(workloads, leave_out):
            name = f"{root}/{path.relative_to(workloads)}"
            try:
                if path != target and add_masked(tar, path, name, scrubber_for(path)):
                    count += 1
            except (PermissionError, FileNotFoundError) as error:
                leave_out(error)  # it is another user's, or a running job has removed it
        if damaged:
            _add_damage(tar, root, [str(path.relative_to(workloads)) for path in damaged])
    return count


@contextmanager
def new_archive(target: Path, flag: str) -> Iterator[tarfile.TarFile]:
    """Create a .tar.zst, which is removed again unless it is completed."""
    try:
        file = target.open("xb")
    except FileExistsError:
        raise UserError(f"{target} already exists. Choose another {flag}.") from None
    try:
        with (
            file,
            zstandard.open(file, "wb") as stream,
            tarfile.open(fileobj=stream, mode="w|") as tar,
        ):
            yield tar
    except BaseException:
        target.unlink()
        raise


def add_bytes(tar: tarfile.TarFile, name: str, content: bytes) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    entry.mtime = int(time.time())
    tar.addfile(entry, io.BytesIO(content))


def add_masked(tar: tarfile.TarFile, path: Path, name: str, scrubber: Scrubber) -> bool:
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
    add_bytes(tar, f"{root}/{DAMAGE_FILE}", content)


def _archived(workloads: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    for workload in folders_in(workloads):
        # Plain sbatch recipes write here.
        yield from sorted([*workload.glob("llmb-config_*.yaml"), *workload.glob("slurm-*.out")])
        if os.access(workload, os.X_OK) and not (workload / "experiments").exists():
            continue
        yield from files_under(workload / "experiments", on_error)


def files_under(top: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """Yield the records and logs in a folder of runs, without models, traces and code."""
    for folder, folders, names in os.walk(top, onerror=on_error):
        unwanted = _LEFT_OUT_FOLDERS | (_LEFT_OUT_OF_RUNS if RECORD_FILE in names else set())
        folders[:] = sorted(set(folders) - unwanted)
        links = [name for name in folders if Path(folder, name).is_symlink()]
        for name in sorted(names + links):
            if not any(fnmatch.fnmatch(name, pattern) for pattern in _LEFT_OUT_FILES):
                yield Path(folder, name)
