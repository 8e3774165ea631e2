"""Saves torch's record of a rank's last collectives, for torchfrtrace to read after a hang."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from llmb_run.train.world import World


def save_last_collectives(world: World, folder: Path) -> None:
    """Write this rank's trace of collectives into the folder.

    NCCL would do so at its timeout, but the watchdog ends the job before that.
    """
    if world.backend not in ("nccl", "gloo"):
        return
    c10d: Any = torch._C._distributed_c10d
    assert dist.group.WORLD
    name = dist.group.WORLD._get_backend(world.device).name()
    if name == "nccl":
        trace = c10d._dump_nccl_trace(includeStackTraces=False)
    elif name == "gloo":
        trace = c10d._dump_fr_trace(includeStackTraces=False)
    else:  # nccl2, which `nccl` means from torch 2.16 on
        trace = c10d._dump_fr_trace(includeStackTraces=False, backend=name)
    folder.mkdir(exist_ok=True)
    (folder / f"rank_{world.rank}").write_bytes(trace)
