"""Stored runs of NVIDIA's Qwen3 30B recipe, as NeMo-Run and Megatron-Bridge leave them."""

import tempfile
from pathlib import Path

from llmb_run.jobs.tracking import finalise
from llmb_run.runs.run import Status
from support.recipes import new_run

# NVIDIA's row for 8 GB300s in 26.06.01, in TFLOPS and in tokens/s for each GPU.
PUBLISHED = 1029
TOKENS = 44544
NAME = "pretrain_qwen3_30b_a3b_fp8_mx_gpus8_tp1_pp1_cp1_vpNone_ep8_etp1_mbs8_gbs512"
_NON_DEFAULT = {
    "bf16": True,
    "expert_model_parallel_size": 8,
    "expert_tensor_parallel_size": 4,
    "fp8": "'e4m3'",
    "fp8_recipe": "'mxfp8'",
}
_OTHERS = {"global_batch_size": 512, "micro_batch_size": 8, "sequence_length": 4096}


def _summary(changes):
    """A change to None leaves a setting at Megatron Core's default."""
    settings = {k: v for k, v in (_NON_DEFAULT | _OTHERS | changes).items() if v is not None}
    lines = ["=" * 70, "Configuration Summary (Non-Default Values vs Megatron Core)", "=" * 70]
    lines += ["", "[model] Non-default values (vs Mcore TransformerConfig):"]
    lines += [f"  {k}: {v}  (Mcore default: None)" for k, v in settings.items() if k not in _OTHERS]
    lines += ["", "-" * 70, "Other Configuration Values:", "-" * 70, "", "[train]:"]
    lines += [f"  {k}: {v}" for k, v in settings.items() if k in _OTHERS]
    return "\n".join([*lines, "", "[dataset]:", "  context_parallel_size: 1", "", "=" * 70, ""])


def bridge_run(
    site,
    share=1,
    *,
    summary=(),
    name=NAME,
    image="/llmb/images/nvidia+nemo+26.06.01.sqsh",
    batch=512,
    flops=1,
    batch_id=None,
    scale=8,
    **record,
):
    """A run at this share of the published speed. With None, it has no `summary` or no script."""
    experiments = site.dir / "workloads/pretrain_qwen3/experiments" / name
    experiments.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=experiments, prefix=f"{name}_")) / name
    folder.mkdir()
    usual = {
        "workload": "pretrain_qwen3",
        "model_size": "30b",
        "dtype": "fp8",
        "gpu_type": "gb300",
        "launcher_type": "megatron_bridge",
        "framework": "megatron_bridge",
        "params": {},
        "batch": batch_id,
        "settings": {"container_info": {"images": ["nvcr.io#nvidia/nemo:26.06.01"]}},
    }
    run = new_run(site, scale, output_dir=str(folder), **usual | record)
    if image:
        srun = f"srun --container-image {image} --container-mounts {folder}:/nemo_run bash run.sh\n"
        (folder.parent / f"{name}_sbatch.sh").write_text(srun)
    seconds = flops * batch * 4096 / (scale * TOKENS * share)
    lines = [] if summary is None else [_summary(dict(summary))]
    for number in range(1, 51):
        lines += [
            f"Step Time : {seconds:.2f}s GPU utilization: {PUBLISHED * share:.1f}MODEL_TFLOP/s/GPU",
            f" [2026-01-05 10:00:05] iteration {number:8d}/      50 | elapsed time per iteration "
            f"(ms): {1000 * seconds:.1f} | global batch size: {batch:5d} | lm loss: 6.5E+00 |",
        ]
    (folder / f"log-site.{name}_{run.record.job_id}_0.out").write_text("\n".join(lines) + "\n")
    run.status = Status("COMPLETED", run.record.job_id, 60)
    run.remember_status()
    finalise(run, False, print)
    run.forget_result()
    return run
