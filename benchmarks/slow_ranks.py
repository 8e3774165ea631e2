"""Ten runs with one rank slowed to half speed from outside, and ten healthy ones.

python benchmarks/slow_ranks.py
"""

import contextlib
import itertools
import random
import sys
import tempfile
from pathlib import Path

import measure  # noqa: F401  (makes the tests' support importable)

from support.install import Install, reach_step
from support.slowing import slowed

LAYOUTS = ["strategy=ddp", "strategy=fsdp2", "tp=2"]

dice, right = random.Random(0), {True: 0, False: 0}
with tempfile.TemporaryDirectory() as scratch:
    site = Install(Path(scratch))
    for layout, is_slowed in itertools.product((LAYOUTS * 4)[:10], (True, False)):
        job = site.submit(
            f"-w pretrain_llama3.1_tiny -d fp32 --scale 2 --set max_steps=30 --set {layout}"
        )
        rank, period = dice.randrange(2), dice.choice([0.01, 0.04, 0.1, 0.2])
        pid = reach_step(job, 1)[rank]["pid"]
        with slowed(pid, 0.5, period) if is_slowed else contextlib.nullcontext():
            result = site.finished(job)["result"]
        right[is_slowed] += result["slow_ranks"] == [rank] * is_slowed
        speeds = [each["speed"] for each in result["ranks"]]
        print(
            f"{layout}, slowed {[rank] * is_slowed}: named {result['slow_ranks']}, speeds {speeds}",
            flush=True,
        )
print(
    f"Named in {right[True]} of 10 slowed runs, and none named in {right[False]} of 10 healthy "
    "ones."
)
sys.exit(right != {True: 10, False: 10})
