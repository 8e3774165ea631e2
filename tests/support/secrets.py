"""Made-up secrets, and the places in which to look for them. Each has `MadeUp` in it."""

import io
import os
import tarfile
from pathlib import Path

import zstandard

SLURM = {"slurm": {"gpu_partition": "gpu"}, "gpus_per_node": 1}
AWKWARD = "MadeUp \"é'\\/&@:1"


def stand_in_slurm(folder, sbatch):
    """The PATH to Slurm clients that say nothing, but for an sbatch with this script."""
    folder.mkdir()
    for name in ("sbatch", "squeue", "sacct", "scontrol"):
        scripts = {"sbatch": sbatch, "scontrol": '[ "$2" != hostnames ] || echo n1'}
        (folder / name).write_text(f"#!/bin/sh\n{scripts.get(name, '')}\n")
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


def leaks(site):
    files = [path for path in site.dir.rglob("*") if path.is_file() and path != site.config]
    return [path for path in files if b"MadeUp" in path.read_bytes()]


def archived(site, **env):
    """The text of each file in a new archive, by its name."""
    path = site.dir.parent / "a.tar.zst"
    site.call("archive -o", path, env=env)
    with zstandard.open(path) as stream, tarfile.open(fileobj=io.BytesIO(stream.read())) as tar:
        return {Path(member.name).name: tar.extractfile(member).read().decode() for member in tar}
