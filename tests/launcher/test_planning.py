"""What is refused before submission, and the arithmetic behind the numbers."""

import pytest
import yaml

from llmb_run.config.workload.catalog import read_recipes
from llmb_run.contract.hardware import HARDWARE, identify
from llmb_run.contract.model.flops import ModelCost
from llmb_run.contract.model.shape import Shape
from support import WORKLOADS


def on(install, gpu_type, **more):
    return install(gpu_type=gpu_type, gpus_per_node=8, slurm={"gpu_partition": "gpu"}, **more)


def shape(workload, size):
    metadata = yaml.safe_load((WORKLOADS / workload / "metadata.yaml").read_text())
    return Shape.of(metadata["sizes"][size]["architecture"])


def flops_per_token(of, length):
    return of.cost().flops(length, length, length**2) // length


@pytest.mark.parametrize(
    ("workload", "size", "length", "parameters", "flops"),
    [
        ("pretrain_llama3.1", "8b", 8192, 8_030_261_248, 57_912_852_480),
        ("pretrain_llama3.1", "70b", 8192, 70_553_706_496, 481_434_796_032),
        ("pretrain_gpt3", "5b", 2048, 5_051_228_160, 32_665_239_552),
    ],
)
def test_published_counts(workload, size, length, parameters, flops):
    assert shape(workload, size).parameters == parameters
    assert flops_per_token(shape(workload, size), length) == flops


def test_other_published_figures():
    gpt2 = Shape(12, 768, 12, 12, 3072, 50257, True, 1024)
    gpt3 = Shape(96, 12288, 96, 96, 49152, 51200, True, 2048)
    assert flops_per_token(gpt2, 1024) * 1024 == 874_944_921_600  # nanoGPT
    assert flops_per_token(gpt3, 2048) * 2048 == 2_204_555_173_429_248
    # The number in Llama 3.2 1B's safetensors.
    assert shape("pretrain_llama3.1", "1b").parameters == 1_235_814_400
    largest = shape("pretrain_llama3.1", "405b")
    assert largest.parameters == pytest.approx(405.9e9, rel=2e-4)
    assert flops_per_token(largest, 8192) * 8192 == pytest.approx(2.151e16, rel=3e-4)
    # NVIDIA's figure for Llama 3.1 8B: 128 sequences in 12.27 s on 8 H100s.
    rate = flops_per_token(shape("pretrain_llama3.1", "8b"), 8192) * 8192 * 128 / 12.27 / 8e12
    assert rate / HARDWARE["h100"].peak_tflops["bf16"] == pytest.approx(0.6247, abs=0.0015)


def test_frozen_weights_cost_two_thirds():
    assert ModelCost(10, 1000, 100, False, 2, 8).flops(5, 3, 25) == 5 * 4060 + 3 * 400 + 25 * 192


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GB200", 2450),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA L40S", 362),
        ("NVIDIA GH200 480GB", 989),
        ("AMD Instinct MI300X VF", 1307),
        ("NVIDIA H200 NVL", None),
        ("NVIDIA H20", None),
        ("NVIDIA H100", None),
        ("GRID A100-4C", None),
        ("NVIDIA L4-6Q", None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
    ],
)
def test_a_peak_is_never_guessed(name, peak):
    hardware = identify(name)
    assert (hardware.peak_tflops["bf16"] if hardware else None) == peak


@pytest.mark.parametrize(
    "gpu",
    ["cpu", *(pytest.param(n, marks=() if n == "h100" else pytest.mark.long) for n in HARDWARE)],
)
@pytest.mark.slow
def test_every_listed_default_is_valid_and_fits(gpu):
    checked = 0
    for recipe in read_recipes(None, pytest.fail).values():
        for supported in recipe.supported_scales(gpu):
            if gpu != "cpu" and supported.size in ("tiny", "135m"):
                continue
            if recipe.schema.takes_config(supported.size):
                continue
            for scale in supported.scales:
                spec = recipe.schema.spec(supported.size, supported.dtype, scale, gpu, {})
                if gpu.startswith("trn") and supported.by_name_only:
                    continue
                assert recipe.schema.problems(spec) == [], spec
                if gpu != "cpu" and recipe.key.startswith(("pretrain", "finetune")):
                    memory = recipe.schema.kind.memory(spec)
                    assert 1 < memory.total <= 0.9 * HARDWARE[gpu].memory_gb, spec
                checked += 1
    assert checked >= 5


@pytest.mark.parametrize(
    ("gpu", "line", "message"),
    [
        (
            "h100",
            "finetune_granite_2b -d fp8 --set lora_r=8",
            "lora_r must be a multiple of 16, not 8. Try 16.",
        ),
        ("a100", "finetune_granite_2b -d fp8 --force", "needs compute capability 8.9"),
        ("t4", "finetune_llama2_7b -d bf16 --force", "needs compute capability 8.0"),
        ("h100", "finetune_granite_2b -d fp8 --set disable_amp=false", "known to give NaN"),
        (
            "h100",
            "finetune_granite_2b -d fp8 --set disable_amp=false --set adapter=lora --set "
            "strategy=ddp",
            "known to give NaN",
        ),
        ("h100", "finetune_qwen_1.5b -d fp32 --set strategy=fsdp2", "supports only DDP"),
        ("h100", "pretrain_llama3.1_8b -d bf16 --set tp=3", "Use tp=2 or 4."),
        ("h100", "pretrain_gpt3_5b -d bf16 --set tp=16", "Use scale 16, or tp=8."),
        ("h100", "pretrain_gpt3_5b -d bf16 --set batch_size=3", "global_batch_size=1008 or 1032"),
        ("h100", "pretrain_gpt3_5b -d bf16 --set tp=8 --set seq_len=2047", "Use 2040 or 2048."),
        ("h100", "pretrain_llama3.1_8b -d bf16 --set recompute_layers=33", "the 32 blocks"),
        ("h100", "pretrain_llama3.1_8b -d bf16 --set recompute_layers=few", "number or auto"),
        (
            "h100",
            "pretrain_llama3.1_8b -d bf16 --set recompute_layers=3 --set gradient_checkpointing=on",
            "Set only one.",
        ),
        ("h100", "pretrain_llama3.1_8b -d bf16 --set async_tp=true", "tp above 1"),
        ("h100", "finetune_granite_2b -d bf16 --set reshard_weights=false", "needs strategy=fsdp2"),
        ("mi300x", "finetune_granite_2b -d fp8 --set fp8_library=transformer_engine", "NVIDIA GPU"),
        ("h100", "pretrain_gpt3_5b -d bf16 --set split=0,1", "split must be"),
        (
            "h100",
            "finetune_chess_7b -d bf16 --set master_weights=true --set strategy=ddp",
            "which has 85 GB. Try --set strategy=fsdp2.",
        ),
        (
            "h100",
            "pretrain_llama3.1_8b -d bf16 --set batch_size=8 --set gradient_checkpointing=no",
            "Try --set",
        ),
    ],
)
def test_what_would_fail_in_the_queue_is_refused(install, gpu, line, message):
    assert message in on(install, gpu).call(f"submit --dry-run --scale 8 -w {line}", code=1).err


def test_force_overrides_a_risk_and_fp8_turns_amp_off(install):
    site = on(install, "h100")
    [usual] = site.plan("-w finetune_granite_2b -d fp8 --scale 8")
    assert (usual["params"]["disable_amp"], usual["params"]["batch_size"]) == (True, 2)
    assert site.plan("-w finetune_granite_2b -d fp8 --scale 8 --set disable_amp=false --force")
    [large] = site.plan("-w pretrain_llama3.1_405b -d bf16 --scale 8 --force")
    assert large["estimated_memory_gb"] > 405.9 * 16 / 8


def test_gpt3_keeps_its_global_batch_by_accumulation(install):
    site = install(gpu_type="trn1", slurm={"gpu_partition": "trn"})
    jobs = site.plan("-w pretrain_gpt3_5b --scale 32,512")
    assert [(job["nodes"], job["params"]["grad_accum"]) for job in jobs] == [(16, 16), (1, 256)]
    assert "or scale 512 or 1024" in site.call("submit -w pretrain_gpt3_5b --scale 544", code=1).err


def test_all_ten_bench_variables_reach_the_spec(install):
    values = {
        "MODEL": ("model", "a/b"),
        "DATASET": ("dataset", "c/d"),
        "DATASET_CONFIG": ("dataset_config", "socratic"),
        "BATCH_SIZE": ("batch_size", 3),
        "MAX_SEQ_LENGTH": ("seq_len", 256),
        "MAX_STEPS": ("max_steps", 17),
        "LEARNING_RATE": ("learning_rate", 1e-4),
        "WARMUP_STEPS": ("timing_warmup_steps", 4),
        "GRAD_ACCUM": ("grad_accum", 6),
        "LOG_FREQ": ("log_interval", 7),
    }
    site = on(install, "h100", environment={f"BENCH_{k}": str(v) for k, (_, v) in values.items()})
    [job] = site.plan("-w finetune_qwen_1.5b -d fp32 --scale 4")
    assert dict(values.values()).items() <= job["params"].items()
    assert job["estimated_memory_gb"] is None
