"""One rank of `run_cases`. Usage: case_rank.py FOLDER WORKLOAD..."""

import contextlib
import functools
import json
import os
import re
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

sys.path[0] = str(Path(__file__).parents[1])  # this folder's modules would hide others

import torch

from llmb_run.train import loop, probe
from llmb_run.train.arguments import parse_arguments
from llmb_run.train.models import random_init
from llmb_run.train.monitoring.progress import RankProgress
from llmb_run.train.session import Session
from llmb_run.train.timing.step_timer import StepTimer
from llmb_run.train.world import join_world
from support import WORKLOADS, eventually
from support.ranks import load_workload

_LAG_S = 0.015
# MPI spins while it waits. A rank that has used more than this has long finished its own work.
_STEP_CPU_S = 0.1


def _copying_as_cuda_does():
    """CUDA's foreach copy goes through fp32, where every NaN of a half type becomes the same."""
    copy = torch._foreach_copy_

    def through_fp32(targets, sources):
        halves = (torch.float16, torch.bfloat16)
        copy(targets, [x.where(~x.isnan(), torch.nan) if x.dtype in halves else x for x in sources])

    torch._foreach_copy_ = through_fp32


def _keep_waiting(pid, is_mpi):
    """Return once the process has been waiting for all of _LAG_S."""

    def state():
        status = Path(f"/proc/{pid}/status").read_text()
        return re.findall(r"^(?:State|\w+_ctxt_switches):\s+(\w+)", status, re.M)

    def cpu_s():
        user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    cpu_began = cpu_s()

    def has_waited():
        before, is_spinning = state(), cpu_s() - cpu_began > _STEP_CPU_S
        time.sleep(_LAG_S)
        return is_spinning if is_mpi else before[0] == "S" and state() == before

    eventually(has_waited, pause=0)


@contextlib.contextmanager
def _lagging(session):
    """In timed steps, keep the other rank waiting after each block and before the last all-reduce.

    A sleep counts only if that rank was blocked throughout, so a busy machine changes nothing.
    """
    advance, before_step, after_step = (
        RankProgress.advance,
        StepTimer.before_step,
        StepTimer.after_step,
    )
    sleeps, is_on = [], [False]

    def begin(self, is_timed):
        is_on[0] = is_timed
        before_step(self, is_timed)

    def end(self, *arguments):
        is_on[0] = False
        after_step(self, *arguments)

    def advance_late(self):
        if is_on[0]:
            _keep_waiting(session.ranks[0]["pid"], session.world.backend == "mpi")
            sleeps.append(_LAG_S)
        advance(self)

    with (
        mock.patch.object(RankProgress, "advance", advance_late),
        mock.patch.multiple(StepTimer, before_step=begin, after_step=end),
    ):
        yield
    (session.run_dir / "slept_s").write_text(str(sum(sleeps)))


@contextlib.contextmanager
def _stopping_after(steps):
    with (
        mock.patch.object(loop, "run_step", wraps=loop.run_step) as run_step,
        mock.patch.object(loop.StopRequest, "is_set", lambda _: run_step.call_count == steps),
    ):
        yield


def _run_all(folder, keys):
    # Otherwise gloo's threads preempt one that holds their lock, and spin until it runs again.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    workloads = {key: load_workload(key) for key in keys}
    probe._WINDOW_S = probe._CONFIRMING_WINDOW_S = 0.005
    StepTimer._time_a_mark = lambda self: 1e-9  # so that every timed step is measured
    # The cases draw the same weights, and a tile is up to 64 times as wide as a tiny matrix.
    random_init._normal_tile = functools.lru_cache(1024)(random_init._normal_tile)
    _copying_as_cuda_does()
    world = None
    for name, flags in json.loads((folder / "cases.json").read_text()).items():
        key = flags.pop("workload")
        stop_at = flags.pop("stop_at", None)
        is_lagging = flags.pop("lagging", False)
        workload = workloads[key]
        words = [f"--{k}={v}" if v is not None else f"--{k}" for k, v in flags.items()]
        words += ["--gpu_type=cpu", f"--output_dir={folder / name}"]
        arguments = parse_arguments(WORKLOADS / key, workload.flag_aliases, words)
        world = world or join_world(arguments.spec)
        session = Session(arguments.spec, arguments.run_dir, world)
        lags = is_lagging and world.rank == 1
        try:
            with _lagging(session) if lags else contextlib.nullcontext(), _stopping_after(stop_at):
                workload(session).run()
        except Exception:
            (arguments.run_dir / "error.txt").write_text(traceback.format_exc())
        session.watchdog.disarm()
        session.watchdog._siblings.clear()  # its thread keeps running, and would keep checking them
        world.barrier()
    if world.backend == "mpi":
        sys.modules["mpi4py.MPI"].Finalize()
    os._exit(0)


if __name__ == "__main__":
    _run_all(Path(sys.argv[1]), sys.argv[2:])
