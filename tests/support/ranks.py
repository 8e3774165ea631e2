"""Many training runs in one set of ranks, which then warm up only once."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

from support import WORKLOADS

MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none", "--allow-run-as-root"]
# These also keep torch-xla from asking a cloud's metadata service.
XLA_ON_THE_CPU = {
    "PYTHONPATH": str(WORKLOADS.parent / "src"),
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "XLA_REGISTER_INSTALLED_PLUGINS": "0",
}


def case(workload, **flags):
    """A short run of a workload's tiny size, for `run_cases`."""
    defaults = {"model_size": "tiny", "dtype": "fp32", "max_steps": 4, "slow_tolerance": 0.99}
    return {"workload": workload, **defaults, **flags}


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
    workloads = {flags["workload"] for flags in cases.values()}
    command = [*start, Path(__file__).with_name("case_rank.py"), folder, *workloads]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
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
