"""A wheel of the running llmb-run, for the cluster's image, since no package index has one."""

import importlib.metadata
import stat
from pathlib import Path
from typing import Any
from zipfile import ZipInfo

from wheel.wheelfile import WheelFile  # type: ignore[import-untyped]

import llmb_run
from llmb_run.config.workload.recipe import BUNDLED

WHEEL_NAME = f"llmb_run-{llmb_run.__version__}-py3-none-any.whl"


class _UndatedWheel(WheelFile):  # type: ignore[misc]
    """Uses zip's default date for every file, even RECORD, so that the wheel is reproducible."""

    def writestr(self, name: Any, data: Any, compress_type: int | None = None) -> None:
        entry = ZipInfo(name)
        entry.external_attr = (stat.S_IFREG | 0o644) << 16
        super().writestr(entry, data, self.compression)


def write_wheel(folder: Path) -> None:
    """Write the package and the bundled workloads into `folder`, as WHEEL_NAME."""
    roots = {"llmb_run": Path(llmb_run.__file__).parent, "llmb_run/workloads": BUNDLED}
    # Keyed by name to avoid duplicates: an installed package already contains the workloads.
    sources = {
        f"{prefix}/{path.relative_to(root)}": path
        for prefix, root in roots.items()
        for path in root.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    distribution = importlib.metadata.distribution("llmb-run")
    with _UndatedWheel(folder / WHEEL_NAME, "w") as wheel:
        for name, path in sorted(sources.items()):
            wheel.writestr(name, path.read_bytes())
        for name in ("METADATA", "WHEEL", "entry_points.txt"):
            wheel.writestr(f"{wheel.dist_info_path}/{name}", distribution.read_text(name))
