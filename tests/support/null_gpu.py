"""Running jobs on the null GPU, and the default jobs that there are to run."""

import json
import os
import subprocess

from llmb_run.contract.hardware import ANY_GPU
from llmb_run.contract.kinds.schema import ParamSchema
from llmb_run.yamlfile import read_metadata
from support import ROOT, WORKLOADS

RUN = ROOT / "tests/null_gpu/run"
# NULL_CUDA_SM for each GPU.
GPUS = {"a100": "80", "h100": "90", "b200": "100"}


def run_job(line, gpu="h100", **variables):
    """The figures of a job's last step. Raises if the job does not end well."""
    env = os.environ | {"NULL_CUDA_SM": GPUS[gpu]} | variables
    command = ["timeout", "--kill-after=5", "380", RUN, *line.split()]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{line} failed:\n{done.stdout[-1500:]}{done.stderr[-5000:]}"
    return json.loads(done.stdout.splitlines()[-1])


def is_null(device_name):
    return device_name.endswith("(null device)")


def default_jobs(gpu="h100"):
    """The spec of each size, dtype and scale that a workload lists for any GPU, smallest first."""
    for folder in sorted([*WORKLOADS.glob("pretrain_*"), *WORKLOADS.glob("finetune_*")]):
        metadata = read_metadata(folder / "metadata.yaml")
        schema = ParamSchema(metadata)
        for entry in metadata["run"]["gpu_configs"][ANY_GPU]["model_configs"]:
            if not schema.takes_config(entry["model_size"]):
                for dtype in entry["dtypes"]:
                    for scale in entry["scales"]:
                        yield schema.spec(entry["model_size"], dtype, int(scale), gpu, {})


def line_of(spec):
    return f"{spec.workload} {spec.model_size} {spec.dtype} {spec.scale}"


def one_for_each_mix(specs):
    """Of the jobs with a workload's first dtype, or fp8, those whose features no other has too."""
    first_dtypes = {}
    by_mix = {}
    for spec in specs:
        is_pretraining = "pp" in spec.params
        if first_dtypes.setdefault(spec.workload, spec.dtype) == spec.dtype or is_pretraining:
            by_mix.setdefault(_mix_of(spec), spec)
    return [spec for mix, spec in by_mix.items() if not any(mix < other for other in by_mix)]


def _mix_of(spec):
    params = spec.params
    features = {
        name for name in ("tp", "cp", "pp", "ep", "dp_replicate") if params.get(name, 1) > 1
    }
    features |= {name for name in ("compile", "recompute_layers") if params[name]}
    if spec.scale > 1:
        features.add(params["strategy"])
    features.add(params["pp_schedule"] if "pp" in features else "no pipeline")
    if "pp" in params:
        features.add(("keeps weights", params["keep_unsharded"] or not params["reshard_weights"]))
    return frozenset({spec.workload, spec.dtype, *features})
