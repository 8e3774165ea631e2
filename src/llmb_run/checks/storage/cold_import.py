"""Times `import torch` with its files dropped from the node's cache."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

from llmb_run.contract.files import Json, forget_cached

# Prints the modules and the libraries that the import has loaded.
_LIST_FILES = """
import sys, torch
for module in list(sys.modules.values()):
    print(getattr(getattr(module, "__spec__", None), "cached", None) or "")
with open("/proc/self/maps") as maps:
    print(*(line.split(None, 5)[-1].strip() for line in maps), sep="\\n")
"""


def forget_torch(limit_s: float) -> Json:
    """Import torch to see which files that reads, and drop them from the cache."""
    if importlib.util.find_spec("torch") is None:
        return {"problem": "the job's Python has no torch"}
    answer = _run(_LIST_FILES, limit_s)
    for name in set(answer.pop("output", "").splitlines()):
        if name.startswith("/") and not name.startswith("/dev/"):
            with contextlib.suppress(OSError), Path(name).open("rb") as file:
                forget_cached(file.fileno())
    return answer


def import_torch(limit_s: float) -> Json:
    return _run("import torch", limit_s)


def _run(code: str, limit_s: float) -> Json:
    """Return the `seconds` and the `output`, or a `problem`. A time-out counts as that long."""
    began = time.perf_counter()
    try:
        done = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, timeout=limit_s, check=False
        )
    except subprocess.TimeoutExpired:
        return {"seconds": limit_s}
    if done.returncode:
        return {"problem": os.fsdecode(done.stderr).strip().rpartition("\n")[2] or "it crashed"}
    return {"seconds": time.perf_counter() - began, "output": os.fsdecode(done.stdout)}
