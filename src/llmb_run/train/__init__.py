"""The training core that every workload shares."""

import gc
import sys

from llmb_run.contract.libraries import outdated

# Checked here, because with an older torch our imports would fail first, and not say why.
if _too_old := outdated(["torch"]):
    sys.exit(f"ERROR: {_too_old[0]}")

# Importing torch and transformers makes a million long-lived objects. Searching them for cycles
# at Python's usual rate takes a quarter of start-up, and later stalls one rank while others wait.
gc.set_threshold(50_000)
