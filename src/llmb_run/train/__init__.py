"""The training core that every workload shares."""

import gc
import os
import sys

from llmb_run.contract.libraries import outdated

# Checked here, because with an older torch our imports would fail first, and not say why.
if _too_old := outdated(["torch"]):
    sys.exit(f"ERROR: {_too_old[0]}")

# transformers and bitsandbytes would fetch kernels from the hub and run them, unasked. An offline
# node would crash, and a result would rest on code that it does not name. Both get them through
# the `kernels` package, so that is hidden from any library that looks for it.
if os.environ.setdefault("USE_HUB_KERNELS", "NO").upper() not in ("1", "ON", "YES", "TRUE"):
    sys.modules["kernels"] = None  # type: ignore[assignment]

# Importing torch and transformers makes a million long-lived objects. Searching them for cycles
# at Python's usual rate takes a quarter of start-up, and later stalls one rank while others wait.
gc.set_threshold(50_000)
