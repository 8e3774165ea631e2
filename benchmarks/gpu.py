"""Our trainer against transformers and torchtitan on one GPU, with random weights.

It needs no network and installs nothing. Without a GPU, it rehearses on the CPU at a tiny size.

    python benchmarks/gpu.py [--peer TORCHTITAN_CHECKOUT] [--only PART] [--rounds N]
"""

import argparse
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measure import ROOT, alternate, report

from llmb_run.contract.estimate.layout_search import USABLE_SHARE, with_params
from llmb_run.contract.estimate.memory import estimate_gb, tensors_gb
from llmb_run.contract.kinds.schema import ParamSchema
from llmb_run.contract.params.pretrain import PretrainParams
from llmb_run.contract.records.events import stream_events
from llmb_run.train.device import local_gpu_type, local_hardware
from llmb_run.train.finetune.encoding import IGNORED
from llmb_run.train.finetune.random_model import write_random_model
from llmb_run.yamlfile import read_metadata
from support.null_gpu import is_null

GPU_TYPE = local_gpu_type()
HARDWARE = local_hardware(GPU_TYPE)
ON_GPU = HARDWARE.is_gpu
HERE = Path(__file__).resolve().parent


def planned(workload, size, dtype, **given):
    schema = ParamSchema(read_metadata(ROOT / "workloads" / workload / "metadata.yaml"))
    return schema.spec(size if ON_GPU else "tiny", dtype, 1, GPU_TYPE, given, HARDWARE)


def run(command, **options):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    if not ON_GPU:
        env["OMP_NUM_THREADS"] = "1"
    env |= options.pop("env", {})
    env["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(ROOT / "src"), str(HERE), env.get("PYTHONPATH")])
    )
    done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(
            f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}"
        )
    return done


def saved(spec, scratch):
    path = Path(tempfile.mkdtemp(dir=scratch), "spec.json")
    spec.save(path)
    return path


def ours(spec, scratch):
    path = saved(spec, scratch)
    run([sys.executable, ROOT / "workloads" / spec.workload / "train.py", "--spec", path])
    result = json.loads(path.with_name("result.json").read_text())
    steps = [event for event in stream_events(path.parent) if event["event"] == "step"]
    return result | {"losses": [step["loss"] for step in steps]}


def transformers(spec, scratch):
    done = run([sys.executable, HERE / "gpu_transformers.py", saved(spec, scratch)])
    return json.loads(done.stdout.splitlines()[-1])


def torchtitan(spec, scratch, checkout):
    """Run torchtitan, in its checkout's .venv if there is one, since it needs torch's nightlies."""
    path = saved(spec, scratch)
    python = checkout / ".venv/bin/python"
    torchrun = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    train = ["-m", "torchtitan.train", "--module=gpu_torchtitan", "--config=same_work"]
    done = run(
        [
            python if python.exists() else sys.executable,
            *torchrun,
            "--local-addr=127.0.0.1",
            *train,
        ],
        cwd=checkout,
        env={"LLMB_SPEC": str(path), "HF_HOME": str(path.parent), "WANDB_MODE": "disabled"},
    )
    logged = re.findall(r"tps: ([\d,]+)", done.stdout + done.stderr)
    rates = [float(rate.replace(",", "")) for rate in logged[spec.params["timing_warmup_steps"] :]]
    return {"tokens_per_s": statistics.harmonic_mean(rates)}


def llama_blocks(dtype):
    return blocks_that_fit("pretrain_llama3.1", "8b", dtype, batch_size=1, compile=True)


def blocks_that_fit(workload, size, dtype, **given):
    """As many of the model's blocks as fit on every side, with none recomputed."""
    fixed = {"grad_accum": 4, "recompute_layers": 0, "max_steps": 8, "timing_warmup_steps": 3}
    spec = planned(workload, size, dtype, **fixed, **given)
    if not ON_GPU:
        return spec
    # transformers keeps whole logits, and copies of the weights under autocast.
    tokens = spec.params["batch_size"] * spec.params["seq_len"]
    logits_gb = 8 * tokens * spec.architecture["vocab_size"] / 1e9
    for layers in range(spec.architecture["num_hidden_layers"], 0, -1):
        spec = replace(spec, architecture=spec.architecture | {"num_hidden_layers": layers})
        theirs_gb = estimate_gb(with_params(spec, strategy="ddp"), PretrainParams) + logits_gb
        if max(estimate_gb(spec, PretrainParams), theirs_gb) <= USABLE_SHARE * HARDWARE.memory_gb:
            return spec
    sys.exit(f"Not one of the blocks fits in {HARDWARE.memory_gb:g} GB. Use --only lora.")


def pretrain(flags, scratch):
    spec = llama_blocks("bf16")
    print(
        f"Llama: {spec.architecture['num_hidden_layers']} blocks, {spec.params['seq_len']} tokens"
    )
    contenders = {
        "bf16": partial(ours, spec, scratch),
        "transformers": partial(transformers, spec, scratch),
    }
    if "fp8" in HARDWARE.dtypes and importlib.util.find_spec("torchao"):
        contenders["fp8"] = partial(ours, llama_blocks("fp8"), scratch)
    else:
        print("fp8 over bf16: not measured, since torchao or FP8 is missing")
    if flags.peer:
        contenders["torchtitan"] = partial(torchtitan, spec, scratch, flags.peer.resolve())
    else:
        print("bf16 over torchtitan: not measured, since --peer was not given")
    runs = alternate(flags.rounds, **contenders)
    report_mfu("bf16 MFU", runs["bf16"], ">= 0.55")
    for top, bottom, target in (
        ("bf16", "transformers", ">= 1.3"),
        ("bf16", "torchtitan", "> 1"),
        ("fp8", "bf16", ">= 1.25"),
    ):
        if top in runs and bottom in runs:
            rates = (column(runs, name, "tokens_per_s") for name in (top, bottom))
            report(f"{top} over {bottom}, tokens/s", *rates, target)
    for dtype in sorted(runs.keys() & {"bf16", "fp8"}):
        estimates = [tensors_gb(llama_blocks(dtype), PretrainParams)] * flags.rounds
        peaks = column(runs, dtype, "peak_memory_gb")
        report(f"{dtype} memory, estimate over peak", estimates, peaks, "0.9 to 1.1")


def experts(flags, scratch):
    """Qwen3 30B's blocks, each with all of its 128 experts on the one device."""
    # The rehearsal is not compiled, which would take minutes. tests/training compiles experts.
    given = {"layout": "manual", "ep": 1, "batch_size": 2, "compile": ON_GPU}
    spec = blocks_that_fit("pretrain_qwen3", "30b", "bf16", **given)
    print(f"Qwen3: {spec.architecture['num_hidden_layers']} blocks with experts")
    learned = with_params(spec, routing="learned")
    runs = alternate(
        flags.rounds,
        balanced=partial(ours, spec, scratch),
        learned=partial(ours, learned, scratch),
        transformers=partial(transformers, learned, scratch),
    )
    report_mfu("Experts' MFU", runs["balanced"], "none")
    for top, bottom, target in (
        ("learned", "transformers", "> 1"),
        ("balanced", "learned", "none"),
    ):
        rates = (column(runs, name, "tokens_per_s") for name in (top, bottom))
        report(f"Experts, {top} over {bottom}, tokens/s", *rates, target)
    estimates = [tensors_gb(spec, PretrainParams)] * flags.rounds
    peaks = column(runs, "balanced", "peak_memory_gb")
    report("Experts' memory, estimate over peak", estimates, peaks, "0.9 to 1.1")


def report_mfu(title, results, target):
    if results[0]["mfu"] is None:
        print(f"{title}: not measured, since this device's peak is unknown")
    else:
        peaks = [result["peak"]["tflops"] for result in results]
        report(title, [result["tflops_per_device"] for result in results], peaks, target)


def write_examples(path, count, longest):
    """Random tokens, in log-normal lengths fitted to 2,000 of GSM8K's prompts and answers."""
    rng = np.random.default_rng(0)
    normal = rng.multivariate_normal([0, 0], [[1, 0.53], [0.53, 1]], count)
    lengths = np.round([89, 114] * np.exp([0.226, 0.421] * normal)).astype(int)
    with path.open("w") as file:
        for prompt, answer in lengths.tolist():
            tokens = rng.integers(2, 258, min(prompt + answer, longest)).tolist()
            row = {"input_ids": tokens, "labels": [IGNORED] * prompt + tokens[prompt:]}
            file.write(json.dumps(row) + "\n")


def lora(flags, scratch):
    model = scratch / "model"
    dataset = scratch / "examples.jsonl"
    steps, batch = (30, 16) if ON_GPU else (7, 2)
    dtype = "bf16" if ON_GPU else "fp32"
    given = {"adapter": "lora", "lora_dropout": 0.0, "batching": "unpadded", "compile": True}
    given |= {"backend": "auto", "max_steps": steps, "batch_size": batch, "max_grad_norm": 1.0}
    spec = planned("finetune_qwen", "1.5b", dtype, **given, save_model=False)
    spec = with_params(spec, model=str(model), dataset=str(dataset))
    with torch.device("cuda" if ON_GPU else "cpu"):
        write_random_model(model, spec.architecture | {"dtype": torch.bfloat16}, seed=0)
    torch.cuda.empty_cache()
    write_examples(dataset, steps * batch, spec.params["seq_len"])
    runs = alternate(
        flags.rounds,
        ours=partial(ours, spec, scratch),
        trainer=partial(transformers, spec, scratch),
    )
    gap = np.abs(np.subtract(runs["ours"][0]["losses"], runs["trainer"][0]["losses"])).max()
    if gap > (0.05 if ON_GPU else 1e-3):
        sys.exit(f"The losses differ by {gap:.2g}, so the two sides do not do the same work.")
    for name, title, target in (
        ("tokens_per_s", f"tokens/s (losses within {gap:.0e})", ">= 1.5"),
        ("peak_memory_gb", "peak GB", "<= 1"),
    ):
        sides = (column(runs, side, name) for side in ("ours", "trainer"))
        report(f"LoRA over transformers' Trainer, {title}", *sides, target)


def column(runs, contender, name):
    return [result[name] for result in runs[contender]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="a checkout of torchtitan")
    parser.add_argument("--only", choices=["pretrain", "experts", "lora"])
    parser.add_argument("--rounds", type=int, default=1)
    given = parser.parse_args()
    if given.peer and not (ON_GPU and (given.peer / "torchtitan/train.py").exists()):
        parser.error("--peer needs a GPU, and the folder that holds torchtitan/train.py")
    if ON_GPU and "bf16" not in HARDWARE.dtypes:
        parser.error(f"the {HARDWARE.name} has no bf16")
    where = "NO GPU: a rehearsal, whose figures mean nothing"
    if ON_GPU and not is_null(torch.cuda.get_device_name()):
        where = torch.cuda.get_device_name()
    print(f"{where}; torch {torch.__version__}. The targets are for one H100.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for part in (pretrain, experts, lora):
            if given.only in (None, part.__name__):
                part(given, Path(folder))
