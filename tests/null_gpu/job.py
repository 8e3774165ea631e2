"""One rank of a job whose other ranks do not exist. command.py starts it on the null device."""

import ctypes
import json
import math
import os
import runpy
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from null_patches import AFTER_IMPORT, STAND_IN, wrap

import llmb_run
from llmb_run.contract.errors import UserError
from llmb_run.contract.estimate.layout_search import with_params
from llmb_run.contract.estimate.memory import by_pipeline_rank
from llmb_run.contract.hardware import ANY_GPU
from llmb_run.contract.kinds.schema import ParamSchema
from llmb_run.contract.model.layout import AXES
from llmb_run.contract.params.base import RANDOM
from llmb_run.yamlfile import read_metadata

# Those of the checkout whose code runs, so that PYTHONPATH can select another release.
WORKLOADS = Path(llmb_run.__file__).parents[2] / "workloads"
TRAINING = ("pretrain_", "finetune_")
STEPS = {"max_steps": "3", "timing_warmup_steps": "1"}
SHOWN = (*AXES, "batch_size", "grad_accum", "recompute_layers", "compile")


def planned(schema, size, dtype, scale, settings, run_dir):
    from llmb_run.train import device

    gpu_type = device.local_gpu_type()
    defaults = schema.defaults(size, dtype, gpu_type)
    is_downloaded = "adapter" in defaults and defaults["model"] != RANDOM
    offline = {}
    if is_downloaded:
        offline = {"model": RANDOM, "dataset": run_dir / "examples.jsonl", "save_model": "false"}
        offline |= {name: "0" for name in ("eval_examples",) if name in defaults}
        offline["dataset"].touch()
    if defaults.get("backend") == "mpi":
        offline["backend"] = "nccl"
    layers = int(settings.pop("layers", 0))
    given = schema.parse(STEPS | {name: str(value) for name, value in offline.items()} | settings)
    spec = schema.spec(size, dtype, scale, gpu_type, given, device.local_hardware(gpu_type))
    if is_downloaded:
        write_longest_examples(offline["dataset"], spec.params["seq_len"])
    if problems := [problem.message for problem in schema.problems(spec) if not problem.forceable]:
        raise UserError(*problems)
    if layers:
        share = spec.params["recompute_layers"] / spec.architecture["num_hidden_layers"]
        spec = replace(spec, architecture=spec.architecture | {"num_hidden_layers": layers})
        spec = with_params(spec, recompute_layers=math.ceil(share * layers))
    return spec


def write_longest_examples(path, length):
    """The estimate is for examples of the full length."""
    tokens = [2 + place % 256 for place in range(length)]
    path.write_text(64 * (json.dumps({"input_ids": tokens, "labels": tokens}) + "\n"))


def without_other_ranks(rank, scale):
    """Answer for the other ranks as if they were all like this one."""
    from null_store import StoreWithEveryId

    from llmb_run.train import probe, session, world
    from llmb_run.train.monitoring.watchdog import Watchdog

    store = StoreWithEveryId()
    world._rendezvous = lambda: (store, rank, scale)
    world.World.all_gather_scalar = lambda self, value: [value] * scale
    world.World.gather = lambda self, value: [value] * scale
    world.World.broadcast = lambda self, value: value
    world.World.on_rank0 = lambda self, work: work()
    Watchdog.dead_ranks = lambda self: None
    # Its launches would fill the log.
    probe._WINDOW_S = 0.01

    @wrap(session.Session, "__init__")
    def _(original, self, *args):
        original(self, *args)
        self._keeps_record = True


class Steps:
    """Measures each step, and marks its start and end in the log of calls."""

    def __init__(self):
        import torch

        from llmb_run.train import loop

        self.graphs = []
        self.peak_gb = 0
        note = ctypes.CDLL(None).null_cuda_note

        @wrap(loop, "run_step")
        def _(original, *args):
            note(b"step begins")
            torch.cuda.reset_peak_memory_stats()
            graphs, began = loop.graphs_compiled(), time.process_time()
            outcome = original(*args)
            self.host_cpu_s = time.process_time() - began
            self.graphs.append(loop.graphs_compiled() - graphs)
            self.peak_gb = torch.cuda.max_memory_allocated() / 1e9
            self.reserved_gb = torch.cuda.max_memory_reserved() / 1e9
            note(b"step ends")
            return outcome


def figures(steps, spec, memory):
    import torch

    log = Path(os.environ["NULL_CUDA_LOG"]).read_text()
    last_step = log.rpartition("step begins\n")[2].partition("step ends\n")[0]
    calls = Counter(line.split()[0] for line in last_step.splitlines())
    return {
        "stand_in": STAND_IN,
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "launches": calls["kernel"] + calls["gemm"] + calls["cudnn"],
        "collectives": calls["nccl"],
        "copies": calls["copy"],
        "host_waits": calls["wait"],
        "host_cpu_s": round(steps.host_cpu_s, 3),
        "peak_gb": float(f"{steps.peak_gb:.4g}"),
        "reserved_gb": float(f"{steps.reserved_gb:.4g}"),
        "estimate_gb": float(f"{memory.total - memory.runtime:.4g}"),
        "graphs_by_step": steps.graphs,
        "network_calls": sum(line.startswith("network") for line in log.splitlines()),
        "params": {name: spec.params[name] for name in SHOWN if name in spec.params},
    }


def start_warm():
    """In the tests, start again in a fork of a process that has torch loaded.

    Not transformers too, since importing it starts CUDA, which does not survive a fork.
    """
    if "torch" in sys.modules:
        ctypes.CDLL(None).null_cuda_open_log()
    elif os.environ.get("WARM_ADDRESS"):
        import warm_client

        warm_client.hand_over("compiler")


def main(run_dir, workload, size, dtype, scale, *words):
    del AFTER_IMPORT["llmb_run.train.world"]  # gloo would wait for the other ranks
    folder = WORKLOADS / workload
    names = sorted(path.name for path in WORKLOADS.iterdir() if path.name.startswith(TRAINING))
    if workload not in names:
        raise UserError(f"There is no training workload {workload}. Use {', '.join(names)}.")
    metadata = read_metadata(folder / "metadata.yaml")
    # Before torch starts its allocator.
    os.environ.update(metadata["run"]["gpu_configs"].get(ANY_GPU, {}).get("environment", {}))
    start_warm()
    schema = ParamSchema(metadata)
    if size not in schema.sizes:
        raise UserError(f"{workload} has no size {size}. It has {', '.join(schema.sizes)}.")
    settings = dict(word.split("=", 1) for word in words)
    rank, profile = settings.pop("rank", None), settings.pop("profile", None) == "true"
    spec = replace(planned(schema, size, dtype, int(scale), settings, run_dir), profile=profile)
    spec.save(run_dir / "spec.json")

    peaks = by_pipeline_rank(spec, schema.kind.params)
    stage_ranks = spec.scale // spec.params.get("pp", 1)
    fullest = max(peaks, key=lambda stage: peaks[stage].total)
    rank = int(rank or fullest * stage_ranks)
    without_other_ranks(rank, spec.scale)
    steps = Steps()

    @wrap(os, "_exit")
    def _(original, code):
        if code == 0 and steps.graphs:
            ctypes.CDLL(None).null_cuda_note(b"job ends")
            memory = peaks.get(rank // stage_ranks, peaks[fullest])
            print(json.dumps(figures(steps, spec, memory)), flush=True)
        original(code)

    sys.path[0] = str(folder)
    sys.argv = ["train.py", "--spec", str(run_dir / "spec.json")]
    runpy.run_path(str(folder / "train.py"), run_name="__main__")


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), *sys.argv[2:])
    except UserError as error:
        sys.exit("\n".join(f"ERROR: {problem}" for problem in error.problems))
