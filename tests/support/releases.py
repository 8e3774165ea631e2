"""What released commits stored and documented. tests/release/record.py packs it."""

import json
import os
import sys
import tarfile
from functools import cache
from pathlib import Path

from support import ROOT
from support.install import Install, sets

PACKED = ROOT / "tests/release/stored"
RELEASES = ("4e8338a", "228ca21")
# The release whose docs must keep working.
DOCUMENTED = "228ca21"
# Where a release's installs and its Python were while it ran.
HOME = Path("/srv")
VENV = HOME / "venv"
# The jobs in each release's baseline. The fine-tune leaves the checkpoint of step 4.
LINES = {
    "pretrain_llama3.1": f"-s tiny -d fp32 --scale 2 {sets(max_steps=6, tp=2)}",
    "finetune_granite": "-s tiny -d fp32 --scale 2 "
    + sets(max_steps=6, checkpoint_interval=4, adapter="qlora", lora_r=2, strategy="fsdp")
    + f" {sets(gradient_checkpointing=True)}",
    "microbenchmark_nodes": "--scale 2 "
    + sets(matmul_rounds=2, matmul_seconds=0.5, max_message_mb=1, iterations=1),
}


def members_of(release, name):
    """Each entry of a pack, with its content if it is a file."""
    with tarfile.open(PACKED / f"{release}-{name}.tar.xz") as archive:
        return [(item, item.isreg() and archive.extractfile(item).read()) for item in archive]


def restore(release, name, folder):
    """Unpack one of a release's installs, as if this user had made it there with this Python.

    Its `said` has the output of the release's own commands.
    """
    site = Install(folder / name)
    moved = {f"{HOME}/{name}": str(site.dir), str(VENV): sys.prefix}
    for item, content in members_of(release, name):
        parts = Path(item.name).parts
        if parts[0] == ".llmb":  # it has a folder for each user id
            parts = [str(os.getuid()) if part == "0" else part for part in parts]
        path = site.dir.joinpath(*parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        if item.isdir():
            path.mkdir(exist_ok=True)
        elif item.issym():
            path.symlink_to(item.linkname)
        elif item.islnk():
            os.link(site.dir / item.linkname, path)
        else:
            for old, new in moved.items() if b"\0" not in content else ():
                content = content.replace(old.encode(), new.encode())
            path.write_bytes(content)
            path.chmod(item.mode)
            os.utime(path, (item.mtime, item.mtime))
    site.said = {path.stem: json.loads(path.read_text()) for path in site.dir.glob("said/*.json")}
    return site


@cache
def released_docs():
    """The text of each page and example, by its path."""
    return {item.name: content.decode() for item, content in members_of(DOCUMENTED, "docs")}
