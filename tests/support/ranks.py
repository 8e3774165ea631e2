"""Many training runs in one set of ranks, since importing torch takes longer than they do."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

WORKLOADS = Path(__file__).resolve().parents[2] / "workloads"
MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none", "--allow-run-as-root"]
# These also keep torch-xla from asking a cloud's metadata service.
XLA_ON_THE_CPU = {
    "PYTHONPATH": str(WORKLOADS.parent / "src"),
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "XLA_REGISTER_INSTALLED_PLUGINS": "0",
}
_LAG_S = 0.015


def case(workload, **flags):
    """A short run of a workload's tiny size, for `run_cases`."""
    return {"workload": workload, "model_size": "tiny", "dtype": "fp32", "max_steps": 4, **flags}


def launcher(ranks, mpi=False, python=sys.executable):
    """The command that starts this many ranks on loopback, up to the script's name."""
    if mpi:
        return [*MPIRUN, "-np", str(ranks), python]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]


def run_cases(folder, ranks, cases, mpi=False, python=sys.executable, env=None):
    """Run the cases, and return each one's run directory. An exception is saved in error.txt."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cases.json").write_text(json.dumps(cases))
    start = launcher(ranks, mpi, python) if ranks > 1 or mpi else [python]
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1", **(env or {})}
    done = subprocess.run([*start, __file__, folder], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return {name: folder / name for name in cases}


def result(run_dir):
    assert not (run_dir / "error.txt").exists(), (run_dir / "error.txt").read_text()
    return json.loads((run_dir / "result.json").read_text())


def assert_lag_is_communication(run_dir):
    """For a case with `lagging=True` on two ranks: one's sleep is the other's wait."""
    found = result(run_dir)
    parts = found["step_breakdown_s"]
    slept_s = float((run_dir / "slept_s").read_text()) / found["timed_steps"]
    assert abs(sum(parts.values()) - found["step_time_s"]["mean"]) < 1e-9
    # Each is the mean of the two ranks.
    assert parts["communication"] > 0.8 * slept_s / 2 > 0, (parts, slept_s)
    assert parts["compute"] > 0.9 * slept_s / 2, (parts, slept_s)


def load_module(workload, name="train"):
    """Import one of a bundled workload's files."""
    folder = WORKLOADS / workload
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    spec = importlib.util.spec_from_file_location(f"{workload}_{name}", folder / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_workload(workload):
    """The class that a bundled workload's train.py defines."""
    module = load_module(workload)
    defined = [v for v in vars(module).values() if getattr(v, "__module__", "") == module.__name__]
    return next(value for value in defined if isinstance(value, type))


def _copying_as_cuda_does():
    """CUDA's foreach copy goes through fp32, where every NaN of a half type becomes the same."""
    import torch

    copy = torch._foreach_copy_

    def through_fp32(targets, sources):
        halves = (torch.float16, torch.bfloat16)
        copy(targets, [x.where(~x.isnan(), torch.nan) if x.dtype in halves else x for x in sources])

    torch._foreach_copy_ = through_fp32


@contextlib.contextmanager
def _lagging(run_dir):
    """In timed steps, sleep after each block in both passes and before the last all-reduce."""
    from unittest import mock

    from llmb_run.train.monitoring.progress import Progress
    from llmb_run.train.step_timer import StepTimer

    advance, before_step, after_step = Progress.advance, StepTimer.before_step, StepTimer.after_step
    sleeps, is_on = [], [False]

    def begin(self, is_timed):
        is_on[0] = is_timed
        before_step(self, is_timed)

    def end(self, *arguments):
        is_on[0] = False
        after_step(self, *arguments)

    def advance_late(self):
        if is_on[0]:
            sleeps.append(_LAG_S)
            time.sleep(_LAG_S)
        advance(self)

    with (
        mock.patch.object(Progress, "advance", advance_late),
        mock.patch.multiple(StepTimer, before_step=begin, after_step=end),
    ):
        yield
    (run_dir / "slept_s").write_text(str(sum(sleeps)))


def _run_all(folder):
    from unittest import mock

    from llmb_run.train import probe
    from llmb_run.train.arguments import parse_arguments
    from llmb_run.train.session import Session
    from llmb_run.train.world import join_world

    probe._WINDOW_S = probe._CONFIRMING_WINDOW_S = 0.005
    _copying_as_cuda_does()
    world = None
    for name, flags in json.loads((folder / "cases.json").read_text()).items():
        key = flags.pop("workload")
        stop_at = flags.pop("stop_at", None)
        is_lagging = flags.pop("lagging", False)
        workload = load_workload(key)
        words = [f"--{k}={v}" if v is not None else f"--{k}" for k, v in flags.items()]
        words += ["--gpu_type=cpu", f"--output_dir={folder / name}"]
        arguments = parse_arguments(WORKLOADS / key, workload.flag_aliases, words)
        world = world or join_world(arguments.spec)
        session = Session(arguments.spec, arguments.run_dir, world)
        step_numbers = iter(range(1, 10**6))
        lags = is_lagging and world.rank == 1
        try:
            with (
                _lagging(arguments.run_dir) if lags else contextlib.nullcontext(),
                mock.patch(
                    "llmb_run.train.loop.StopRequest.is_made",
                    lambda self, step_numbers=step_numbers, stop_at=stop_at: (
                        next(step_numbers) == stop_at
                    ),
                ),
            ):
                workload(session).run()
        except Exception:
            (arguments.run_dir / "error.txt").write_text(traceback.format_exc())
        session.watchdog.disarm()
        world.barrier()
    if world.backend == "mpi":
        sys.modules["mpi4py.MPI"].Finalize()
    os._exit(0)


if __name__ == "__main__":
    del sys.path[0]  # this folder's modules would hide others
    _run_all(Path(sys.argv[1]))
