"""The copy of our code that a job runs, so that an upgrade cannot change a queued job."""

import hashlib
import os
import shutil
import uuid
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_MAX_FILE_BYTES = 10 * 1024 * 1024


class Snapshot:
    def __init__(self, workload_folder: Path, private_dir: Path) -> None:
        sources = {"llmb_run/__init__.py": _PACKAGE / "__init__.py"}
        for name, folder in (
            ("llmb_run/contract", _PACKAGE / "contract"),
            ("llmb_run/train", _PACKAGE / "train"),
            ("workload", workload_folder),
        ):
            sources |= {f"{name}/{path.relative_to(folder)}": path for path in _files(folder)}
        self.files = {name: path.read_bytes() for name, path in sorted(sources.items())}
        digest = hashlib.sha256()
        for name, content in self.files.items():
            digest.update(f"{name}\0{len(content)}\0".encode() + content)
        self.dir = private_dir / "code" / digest.hexdigest()[:16]

    def install(self) -> None:
        if self.dir.exists():
            return
        draft = self.dir.with_name(f".{uuid.uuid4().hex}")
        try:
            for name, content in self.files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(content)
            draft.rename(self.dir)
        except OSError:
            if not self.dir.exists():  # else another launcher was quicker
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _files(root: Path) -> list[Path]:
    """Code and small files. Data of any size is named by the `dataset` parameter instead."""
    found = []
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        found += [
            Path(folder, name) for name in names if not name.startswith(".") and name != "README.md"
        ]
    return [path for path in found if path.stat().st_size <= _MAX_FILE_BYTES]
