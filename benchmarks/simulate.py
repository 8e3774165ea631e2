"""One training step of the H100 defaults, at full size, on fake ranks and fake tensors.

It shows that a layout works at its scale, and counts what the step does: the peak of its tensors
beside the launcher's estimate, the FLOPs executed over the model's, the collectives of a
micro-batch, and the blocks that ran compiled. With no arguments, it exits with 1 if a count misses
its target.

    python benchmarks/simulate.py
    python benchmarks/simulate.py pretrain_llama3.1 70b 64 --layers 4 tp=4
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from dataclasses import replace

from measure import ROOT

from llmb_run.contract.fitting import with_params
from llmb_run.contract.hardware import HARDWARE
from llmb_run.contract.layout import AXES
from llmb_run.contract.memory import by_pipeline_rank
from llmb_run.contract.param_schema import ParamSchema
from llmb_run.yamlfile import read_metadata

# Two kinds of block, such as recomputed and not, and the loss in up to two parts.
MAX_GRAPHS = 4
MAX_HOST_GB = 4
# Each case's own limits.
CASES = {
    "pretrain_llama3.1 8b 8": {"executed_over_model_flops": 1.10},
    "pretrain_llama3.1 8b 8 --dtype fp8": {},
    "pretrain_llama3.1 8b 8 compile=false": {},
    "pretrain_llama3.1 8b 64": {"executed_over_model_flops": 1.10},
    "pretrain_llama3.1 1b 1": {},
    "pretrain_llama3.1 8b 8 seq_len=131072": {},
    "pretrain_llama3.1 8b 8 seq_len=131072 layout=auto": {},
    "pretrain_llama3.1 70b 64": {},
    "pretrain_llama3.1 405b 128": {},
    "pretrain_llama3.1 405b 256": {},
    "pretrain_llama3.1 405b 512 tp=8 pp=8": {},
    "pretrain_qwen3 30b 8": {},
    "pretrain_qwen3 30b 64": {},
    "pretrain_qwen3 235b 512": {},
    "pretrain_gpt3 5b 8": {},
    "pretrain_gpt3 5b 512": {},
    "finetune_granite 2b 8": {"collectives": 721 // 4},
    "finetune_llama2 7b 8": {},
    "finetune_chess 7b 8": {},
    "finetune_qwen 1.5b 8 --dtype fp32": {},
}


def planned(workload, size, scale, dtype, layers, settings):
    metadata = read_metadata(ROOT / "workloads" / workload / "metadata.yaml")
    schema = ParamSchema(metadata)
    given = schema.parse(dict(setting.split("=") for setting in settings))
    spec = schema.spec(size, dtype, scale, "h100", given)
    if layers:  # with the same share of them recomputed
        share = spec.params["recompute_layers"] / spec.architecture["num_hidden_layers"]
        spec = replace(spec, architecture=spec.architecture | {"num_hidden_layers": layers})
        spec = with_params(spec, recompute_layers=round(share * layers))
    # Further micro-batches would repeat the second, or those of a full pipeline.
    passes = min(spec.params["grad_accum"], 2 * spec.params.get("pp", 1))
    if "global_batch_size" in spec.params:
        batch = spec.params["global_batch_size"] // spec.params["grad_accum"] * passes
        spec = with_params(spec, global_batch_size=batch)
    return with_params(spec, grad_accum=passes)


def simulate(pipeline_rank, **request):
    from fake_step import count_step

    from llmb_run.train.device import peak_resident_gb

    spec = planned(**request)
    peaks = by_pipeline_rank(spec)
    if pipeline_rank is None:
        pipeline_rank = max(peaks, key=lambda rank: peaks[rank].total)
    elif pipeline_rank not in peaks:
        sys.exit(f"Only these ranks of the pipeline have an estimate: {sorted(peaks)}")
    memory = peaks[pipeline_rank]
    began = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        counts = count_step(spec, rank=pipeline_rank * spec.scale // spec.params.get("pp", 1))
    return counts | {
        "estimated_gb": round(memory.total - memory.runtime, 2),
        "with_runtime_gb": round(memory.total, 2),
        **{name: spec.params[name] for name in AXES if spec.params.get(name, 1) > 1},
        **{name: spec.params[name] for name in ("compile", "batch_size", "recompute_layers")},
        "host_gb": round(peak_resident_gb(), 2),
        "seconds": round(time.perf_counter() - began),
    }


def misses(counts, limits):
    limits = limits | {"host_gb": MAX_HOST_GB}
    found = [f"{name} is above {limit}" for name, limit in limits.items() if counts[name] > limit]
    if abs(counts["estimated_gb"] / counts["tracked_gb"] - 1) > 0.1:
        found.append("the estimate is more than 10% off")
    runtime_gb = counts["with_runtime_gb"] - counts["estimated_gb"]
    if counts["tracked_gb"] + runtime_gb > HARDWARE["h100"].memory_gb:
        found.append("it does not fit")
    if counts["compile"] and (
        counts["graph_breaks"] or counts["compiled_blocks"] < counts["blocks"]
    ):
        found.append("a block is not one compiled graph")
    if counts["graphs"] > MAX_GRAPHS:
        found.append("blocks are compiled one by one")
    return found


def run_all():
    missed = False
    for case, limits in CASES.items():
        done = subprocess.run(
            [sys.executable, __file__, *case.split()], stdout=subprocess.PIPE, text=True, check=True
        )
        print(f"{case}: {done.stdout.strip()}", flush=True)
        for miss in misses(json.loads(done.stdout), limits):
            print(f"  MISSED: {miss}", flush=True)
            missed = True
    return 1 if missed else 0


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(run_all())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("size")
    parser.add_argument("scale", type=int)
    parser.add_argument("--dtype", default="bf16")
    parser.add_argument("--layers", type=int, help="shorten the model")
    parser.add_argument("--pipeline-rank", type=int, help="by default, the fullest")
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE")
    print(json.dumps(simulate(**vars(parser.parse_intermixed_args()))))
