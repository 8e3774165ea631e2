"""Reading the GPUs out of Slurm's lists of generic resources."""

import re
from collections import Counter


def gpus_by_type(gres: str) -> Counter[str | None]:
    """Count the GPUs in a list such as `gpu:a100:1(S:0,1),gpu:t4:3,nvme:1`. None is no type."""
    counts: Counter[str | None] = Counter()
    for entry in re.sub(r"\(.*?\)", "", gres).split(","):
        name, *fields = (field for field in entry.strip().split(":") if field != "no_consume")
        if name == "gpu":
            count = int(fields.pop()) if fields and fields[-1].isdecimal() else 1
            counts[fields[0] if fields else None] += count
    return +counts
