"""Allocating one compute node for the doctor's checks."""

import json
import math
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.cluster.slurm import flags, options_of
from llmb_run.config.placement import Options
from llmb_run.config.workload.metadata import Size
from llmb_run.contract.errors import SystemFailure
from llmb_run.planning.job import NativeJob
from llmb_run.schedulers.slurm.client import login_environment
from llmb_run.schedulers.slurm.options import gpu_request, sbatch_options

_QUEUE_WAIT_S = 15
# Extra time for salloc besides the queue and a node's boot, such as for a slow prolog.
_MARGIN_S = 60
# Enough to unpack an image and import torch.
_MAX_MEMORY_GB = 8
# The job options that decide where it may run, or that a site may require.
_SITE_OPTIONS = """account partition qos reservation clusters constraint exclude comment wckey
    licenses mcs-label mem-per-cpu mem-per-gpu cpus-per-gpu""".split()  # noqa: SIM905
# This program exits, which frees the node, when the doctor closes the pipe or is killed.
_HOLD = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"


@contextmanager
def trial_node(
    cluster: Cluster, job: NativeJob, work_s: int, boot_s: int
) -> Iterator[dict[str, str]]:
    """Allocate one device of a node on which the job could run, or raise SystemFailure.

    Yields the variables with which a plain srun starts a step on that node. `boot_s` is how long
    a node that is powered down may take to come up.
    """
    options = _options(cluster, job, work_s)
    if boot_s:
        options["wait-all-nodes"] = "1"  # otherwise salloc returns while the node is still booting
    options = cluster.slurm.without_omitted(options)
    command = ["salloc", *flags(options), sys.executable, "-Ic", _HOLD]
    wait_s = _QUEUE_WAIT_S + boot_s + _MARGIN_S
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        try:
            salloc = subprocess.Popen(
                command,
                env=login_environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                # If it were killed with the doctor, nothing would release the node.
                start_new_session=True,
            )
        except FileNotFoundError:
            raise SystemFailure("salloc is not on the PATH") from None
        with salloc:
            env = None
            try:
                env = _environment_of(salloc, wait_s)
            finally:
                if env is None:
                    salloc.terminate()  # this withdraws the request
            if env is None:
                salloc.wait()
                errors.seek(0)
                raise SystemFailure(errors.read().strip() or f"timed out after {wait_s} s")
            yield env


def _environment_of(salloc: "subprocess.Popen[str]", wait_s: int) -> dict[str, str] | None:
    assert salloc.stdout is not None
    if not select.select([salloc.stdout], [], [], wait_s)[0]:
        return None
    # A site's plugin may print before the command does.
    return next((json.loads(line) for line in salloc.stdout if line.startswith('{"')), None)


def _options(cluster: Cluster, job: NativeJob, work_s: int) -> Options:
    job_options = sbatch_options(cluster, job, Path("/"))
    site_options = options_of(os.environ) | job_options
    options: Options = {
        "immediate": str(_QUEUE_WAIT_S),
        "job-name": "llmb-doctor",
        "nodes": "1",
        "ntasks": "1",
        # The job's own limit is known to fit the partition's.
        "time": str(math.ceil(min(work_s, job.allocation.time_limit_s) / 60)),
        **gpu_request(cluster, 1, 1),
        **{name: site_options[name] for name in _SITE_OPTIONS if name in site_options},
    }
    if "mem" in job_options:
        options.pop("mem-per-cpu", None)
        options.pop("mem-per-gpu", None)
        size = job.recipe.metadata.sizes.get(job.model_size) or Size()
        options["mem"] = f"{min(math.ceil(size.host_memory_gb_per_rank), _MAX_MEMORY_GB)}G"
    return options
