"""The training core that every workload shares."""

import gc

# Importing torch and transformers makes a million lasting objects. Searching them for cycles at
# Python's usual rate takes a quarter of start-up, and later stalls one rank while the others wait.
gc.set_threshold(50_000)
