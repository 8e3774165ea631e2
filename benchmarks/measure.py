"""What the benchmarks share. Each figure is a ratio of two things measured in turn."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The tests' installs, clusters and recipes serve here too.
sys.path.append(str(ROOT / "tests"))
# The checkout's own code, installed or not.
sys.path.insert(0, str(ROOT / "src"))
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "LLMB_SKIP_PP": "1"}


def alternate(rounds, **contenders):
    """Collect each contender's results. The order reverses each round, so drift favours none."""
    results = {name: [] for name in contenders}
    for number in range(rounds):
        order = list(contenders)
        if number % 2 == 1:
            order.reverse()
        for name in order:
            results[name].append(contenders[name]())
    return results


def report(title, tops, bottoms, target):
    """Print the median and range of the rounds' ratios, beside the target."""
    ratios = [top / bottom for top, bottom in zip(tops, bottoms, strict=True)]
    middle, top, bottom = map(statistics.median, (ratios, tops, bottoms))
    print(
        f"{title}: {middle:.3g} (from {min(ratios):.3g} to {max(ratios):.3g}; "
        f"{top:.4g} over {bottom:.4g}); target {target}",
        flush=True,
    )


def timed(command, **options):
    """Run a command, and return its seconds and its peak MB (never less than this process's)."""
    began = time.perf_counter()
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command} exited with {process.returncode}")
    return time.perf_counter() - began, usage.ru_maxrss / 1000
