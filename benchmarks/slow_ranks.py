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

rng = random.Random(0)
correct = {True: 0, False: 0}
with tempfile.TemporaryDirectory() as scratch:
    site = Install(Path(scratch))
    for layout, is_slowed in itertools.product((LAYOUTS * 4)[:10], (True, False)):
        job = site.submit(
            f"-w pretrain_llama3.1_tiny -d fp32 --scale 2 --set max_steps=30 --set {layout}"
        )
        rank = rng.randrange(2)
        period = rng.choice([0.01, 0.04, 0.1, 0.2])
        pid = reach_step(job, 1)[rank]["pid"]
        with slowed(pid, 0.5, period) if is_slowed else contextlib.nullcontext():
            result = site.finished(job)["result"]
        expected = [rank] if is_slowed else []
        if result["slow_ranks"] == expected:
            correct[is_slowed] += 1
        speeds = [rank_result["speed"] for rank_result in result["ranks"]]
        print(
            f"{layout}, slowed {expected}: named {result['slow_ranks']}, speeds {speeds}",
            flush=True,
        )
print(
    f"Named in {correct[True]} of 10 slowed runs, and none named in {correct[False]} of 10 healthy "
    "ones."
)
sys.exit(0 if correct == {True: 10, False: 10} else 1)
