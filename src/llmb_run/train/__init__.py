"""The training core that every workload shares."""

import gc
import os
import sys

from llmb_run.contract.libraries import outdated

# Check first, because with an older torch our imports would fail with an obscure error.
if _too_old := outdated(["torch"]):
    sys.exit(f"ERROR: {_too_old[0]}")

# By default, transformers and bitsandbytes download kernels from the hub and run them. An offline
# node would crash, and a result would depend on unrecorded code. Both use the `kernels` package to
# do so, so we hide that package.
if os.environ.setdefault("USE_HUB_KERNELS", "NO").upper() not in ("1", "ON", "YES", "TRUE"):
    sys.modules["kernels"] = None  # type: ignore[assignment]

# Importing torch and transformers creates a million long-lived objects. At Python's default
# threshold, garbage collection takes a quarter of start-up, and later stalls single ranks.
gc.set_threshold(50_000)
