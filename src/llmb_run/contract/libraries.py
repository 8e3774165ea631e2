"""The minimum versions of the libraries that a job uses.

Run as a script, it prints which of the modules in its arguments are too old. The launcher runs it
in the job's Python, so this file must not import llmb_run.
"""

import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterable

OLDEST = {
    "torch": "2.10",
    "transformers": "4.57",
    "peft": "0.18",
    "bitsandbytes": "0.49",
    "torchao": "0.16",
    "transformer_engine": "2.9",
    "datasets": "4.0",
}
# The last torch that trains on trn1, where we use none of the later features.
_OLDEST_TORCH_WITH_XLA = "2.9"


def release(version: str) -> tuple[int, ...]:
    """Return the major and minor version. A build such as 2.10.0a0 counts as its release."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def outdated(modules: Iterable[str]) -> list[str]:
    """Return a message for each of these modules that is installed but too old."""
    found = []
    for module in modules:
        oldest = OLDEST.get(module)
        if module == "torch" and importlib.util.find_spec("torch_xla"):
            oldest = _OLDEST_TORCH_WITH_XLA
        if oldest is None:
            continue
        version = installed_version(module)
        if version and release(version) < release(oldest):
            found.append(
                f"{module} {version} is too old: llmb-run needs {oldest} or later. Upgrade it for "
                f"{sys.executable}, or use a newer image."
            )
    return found


def installed_version(module: str) -> str | None:
    """Return a module's version, or None if it is absent or has no package metadata."""
    try:
        return importlib.metadata.version(module)
    except importlib.metadata.PackageNotFoundError:
        return None


if __name__ == "__main__":
    print("\n".join(outdated(sys.argv[1:])))
