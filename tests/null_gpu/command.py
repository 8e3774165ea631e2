"""Run a workload's own train.py as one rank of a GPU job, on a device that computes nothing.

    tests/null_gpu/run WORKLOAD SIZE DTYPE SCALE [PARAM=VALUE ...]
    tests/null_gpu/run --exec COMMAND ...

The first form ends with a line of JSON on the job's last step. The second puts any command, and
every rank that it starts, on that device. No figure of either is a GPU's.

Beside the workload's parameters, the first form takes these:

    layers=N       shorten the model to N blocks, with the same share of them recomputed
    rank=N         be this rank; by default, the first of the pipeline's fullest stage
    profile=true   trace the last steps
    run_dir=DIR    keep the run and its log of calls there, or resume the run that is there

The JSON has the step's `launches` (kernels, matmuls and calls of cuDNN), `collectives`, `copies`,
`host_waits` and `host_cpu_s`. `peak_gb` is the allocator's peak of live tensors, `estimate_gb` the
estimate of that, and `reserved_gb` the peak with idle memory. `graphs_by_step` counts compilations.

The host reads zeros from the device, so it cannot run async_tp, MPI, Transformer Engine or Nsight.
A fine-tune gets random weights in place of its download, and learned routing gets an even load.

It needs gcc and torch's CUDA 13 wheel.
NULL_CUDA_SM=80 or 100 makes the device an A100 or a B200, and NULL_CUDA_GPUS sets their number.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from library import HERE, environment


def main(words):
    if words[:1] == ["--exec"] and words[1:]:
        os.execvpe(words[1], words[1:], environment())
    if words in (["--help"], ["-h"]):
        print(__doc__)
        return 0
    if len(words) < 4 or not words[3].isdigit() or not all("=" in word for word in words[4:]):
        return __doc__
    settings = dict(word.split("=", 1) for word in words[4:])
    with tempfile.TemporaryDirectory(prefix="null-gpu-") as scratch:
        run_dir = Path(settings.pop("run_dir", scratch)).absolute()
        run_dir.mkdir(parents=True, exist_ok=True)
        log = run_dir / "calls.log"
        log.write_text("")
        rest = [f"{name}={value}" for name, value in settings.items()]
        command = [sys.executable, HERE / "job.py", run_dir, *words[:4], *rest]
        env = environment() | {"NULL_CUDA_LOG": str(log), "PYTHONFAULTHANDLER": "1"}
        code = subprocess.run(command, env=env).returncode
        return code if code >= 0 else f"The job was killed by {signal.Signals(-code).name}."


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
