"""The copy of our code that a job runs, so that an upgrade cannot change a queued job."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from llmb_run.contract.files import atomic_folder
from llmb_run.contract.text import first_few
from llmb_run.runs.secrets.scrubbing import Scrubber

_PACKAGE = Path(__file__).resolve().parents[1]
# All that a job may import of llmb_run.
_JOB_MODULES = ("__init__.py", "hub.py", "yamlfile.py")
_JOB_PACKAGES = ("checks", "contract", "topology", "train")
_MAX_FILE_BYTES = 10 * 1024 * 1024
_MAX_NAMES_SHOWN = 5
_NAME = "[0-9a-f]{16}"


class Snapshot:
    """The job side of llmb_run and one workload's folder, stored once for each content.

    `files` holds them by their path in the snapshot, and `warnings` says what had to be left out.
    """

    def __init__(self, workload_folder: Path, private_dir: Path) -> None:
        sources = {f"llmb_run/{name}": _PACKAGE / name for name in _JOB_MODULES}
        for package in _JOB_PACKAGES:
            for path in _entries(_PACKAGE / package):
                sources[f"llmb_run/{path.relative_to(_PACKAGE)}"] = path
        too_large = []
        not_files = []
        for path in _entries(workload_folder):
            name = str(path.relative_to(workload_folder))
            if not path.is_file():
                not_files.append(name)
            elif path.stat().st_size > _MAX_FILE_BYTES:
                too_large.append(name)
            else:
                sources[f"workload/{name}"] = path
        self.files = {name: _content(path) for name, path in sorted(sources.items())}
        self.warnings = list(_warnings(workload_folder, too_large, not_files))
        digest = hashlib.sha256()
        for name, content in self.files.items():
            digest.update(f"{name}\0{len(content)}\0".encode() + content)
        self.dir = private_dir / "code" / digest.hexdigest()[:16]

    def install(self) -> None:
        """Write the files to `dir`, unless an earlier job has."""
        # Its time tells `prune` that it is about to be used, before any record does.
        with contextlib.suppress(OSError):
            os.utime(self.dir)
        if self.dir.exists():
            return
        with atomic_folder(self.dir) as draft:
            for name, content in self.files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(content)


def stored_snapshots(private_dir: Path) -> list[Path]:
    """The folder of each snapshot that an install has."""
    return sorted(path for path in private_dir.glob("code/*") if re.fullmatch(_NAME, path.name))


def snapshots_named_in(script: str) -> set[str]:
    """The names of the snapshots that a job's script runs. A pod brings its own copy."""
    return set(re.findall(rf"/\.llmb/code/({_NAME})\b", script))


def _content(path: Path) -> bytes:
    # Its `environment` may hold secrets, which the job gets as variables and not from this copy.
    if path.name == "metadata.yaml":
        return b"".join(Scrubber().file(path))
    return path.read_bytes()


def _entries(root: Path) -> Iterator[Path]:
    """Every file and link under `root`, apart from hidden ones, READMEs and Python's caches."""
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__pycache__"))]
        # os.walk does not enter these.
        links = [name for name in subfolders if Path(folder, name).is_symlink()]
        for name in (*names, *links):
            if not name.startswith(".") and name != "README.md":
                yield Path(folder, name)


def _warnings(folder: Path, too_large: Sequence[str], not_files: Sequence[str]) -> Iterator[str]:
    left_out = f"The job's copy of {folder} leaves out"
    if too_large:
        yield (
            f"{left_out} files above 10 MB: {_listed(too_large)}. If the job needs one, give its "
            "path in a parameter such as `dataset`. Otherwise move it out of the folder."
        )
    if not_files:
        yield (
            f"{left_out} links to folders, broken links and special files: {_listed(not_files)}. "
            "Replace each with a copy of what the job needs, or move it out of the folder."
        )


def _listed(names: Sequence[str]) -> str:
    return first_few(sorted(names), limit=_MAX_NAMES_SHOWN)
