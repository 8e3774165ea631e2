"""Many training runs in one set of ranks, since importing torch takes longer than they do."""

import importlib.util
import json
import os
import subprocess
import sys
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
        workload = load_workload(key)
        words = [f"--{k}={v}" if v is not None else f"--{k}" for k, v in flags.items()]
        words += ["--gpu_type=cpu", f"--output_dir={folder / name}"]
        arguments = parse_arguments(WORKLOADS / key, workload.flag_aliases, words)
        world = world or join_world(arguments.spec)
        session = Session(arguments.spec, arguments.run_dir, world)
        step_numbers = iter(range(1, 10**6))
        try:
            with mock.patch(
                "llmb_run.train.loop.StopRequest.is_made",
                lambda self, step_numbers=step_numbers, stop_at=stop_at: (
                    next(step_numbers) == stop_at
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
