"""Published training speeds, and what the layout model predicts for the same runs.

Sources: the recipes' READMEs in NVIDIA/dgxc-benchmarking v25.04.01 and v25.05; the `benchmarks`
folder of pytorch/torchtitan; Megatron-Bridge's performance summary for the 26.04.01 container; and
the scaling tables of 2021 and 2024 in NVIDIA/Megatron-LM's README.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from llmb_run.contract.estimate.layout_search import planned_step_s, ranked_layouts, step_model
from llmb_run.contract.estimate.step_time import Schedule
from llmb_run.contract.hardware import HARDWARE
from llmb_run.contract.kinds.schema import ParamSchema
from llmb_run.contract.model.layout import Layout
from llmb_run.contract.model.shape import Shape
from llmb_run.contract.params.pretrain import PretrainParams
from llmb_run.yamlfile import read_metadata
from support import WORKLOADS

LLAMA, QWEN, CUSTOM = (
    ParamSchema(read_metadata(WORKLOADS / f"pretrain_{name}" / "metadata.yaml"))
    for name in ("llama3.1", "qwen3", "custom")
)


def gpt(layers, hidden, heads, vocabulary, seq_len):
    sizes = {"n_layer": layers, "n_embd": hidden, "n_head": heads, "n_positions": seq_len}
    return {"model_type": "gpt2", "vocab_size": vocabulary, **sizes}


def bundled(schema, size):
    return schema.spec(size, "bf16", 1, "cpu", {}).architecture


# Each model's configuration and sequence length.
MODELS = {
    "Llama 8B": (bundled(LLAMA, "8b"), 8192),
    "Llama 70B": (bundled(LLAMA, "70b"), 8192),
    "Llama 405B": (bundled(LLAMA, "405b"), 8192),
    "Llama 8B SFT": (bundled(LLAMA, "8b"), 4096),
    "Llama 8B LoRA": (bundled(LLAMA, "8b"), 4096),
    "Qwen3 30B": (bundled(QWEN, "30b"), 4096),
    "Qwen3 235B": (bundled(QWEN, "235b"), 4096),
    "GPT-3 175B": (gpt(96, 12288, 96, 51200, 2048), 2048),
}


class Compared(NamedTuple):
    """Tokens per second and GPU."""

    name: str
    scale: int
    published: float
    modelled: float

    @property
    def error(self):
        return self.modelled / self.published - 1


@dataclass(frozen=True)
class VirtualStages(Layout):
    """Megatron gives a rank any number of pipeline stages, where our trainer gives it two."""

    virtual: int = 1

    @property
    def stages_per_rank(self):
        return self.virtual


def spec_of(architecture, seq_len, gpu, dtype, scale, **params):
    spec = CUSTOM.spec("config", dtype, scale, gpu, {"seq_len": seq_len, "layout": "manual"})
    return replace(spec, architecture=architecture, params=spec.params | params)


def in_layout(model, gpu, dtype, scale, batch, rate, mbs=1, fsdp=False, recompute=False, **degrees):
    """Without `fsdp`, the weights are gathered once a step, as by a distributed optimizer."""
    architecture, seq_len = MODELS[model]
    layout = VirtualStages(**degrees)
    layout = replace(layout, dp_shard=scale // layout.size)
    time_of = step_model(spec_of(architecture, seq_len, gpu, dtype, scale), HARDWARE[gpu])
    time_of = replace(time_of, trains_weights="LoRA" not in model)
    recomputed = time_of.shape.layers if recompute else 0
    passes = batch // layout.data_ranks // mbs
    step_s = time_of.time(Schedule(layout, mbs, passes, recomputed, not fsdp, not fsdp)).total
    name = f"{model} {dtype} on {gpu.upper()}"
    return Compared(name, scale, rate, batch * seq_len / step_s / scale)


def recipe(model, gpu, dtype, per_gpu, step_times, **layout):
    """`step_times` is by scale, and `per_gpu` is the global batch over the scale."""
    tokens = per_gpu * MODELS[model][1]
    return [
        in_layout(model, gpu, dtype, scale, int(per_gpu * scale), tokens / seconds, **layout)
        for scale, seconds in step_times.items()
    ]


def recipes():
    """Each recipe at its smallest and its largest published scale."""
    gpt3 = {"tp": 4, "pp": 8, "virtual": 6}
    llama70 = {"tp": 4, "pp": 4, "cp": 2, "virtual": 5}
    llama405 = {"tp": 4, "pp": 8, "cp": 2, "virtual": 8}
    return [
        recipe("Llama 8B", "h100", "bf16", 16, {8: 12.27, 128: 12.33}, cp=2),
        recipe("Llama 8B", "h100", "fp8", 16, {8: 9.33, 128: 9.54}, cp=2),
        recipe("Llama 70B", "h100", "bf16", 2, {64: 14.66, 2048: 14.66}, **llama70),
        recipe("Llama 70B", "h100", "fp8", 2, {64: 9.86, 2048: 10.15}, tp=4, pp=8, virtual=5),
        recipe("GPT-3 175B", "h100", "bf16", 2, {128: 8.309, 2048: 8.49}, **gpt3),
        recipe("GPT-3 175B", "h100", "fp8", 2, {128: 5.626, 2048: 5.96}, **gpt3),
        recipe("Llama 405B", "gb200", "bf16", 0.5, {128: 9.347, 512: 9.508}, **llama405),
        recipe("Llama 405B", "gb200", "fp8", 0.5, {128: 6.131, 512: 6.244}, **llama405),
        recipe("Llama 8B SFT", "h100", "bf16", 4, {8: 1.32, 32: 1.33}),
        recipe("Llama 8B SFT", "h100", "fp8", 4, {8: 0.95, 32: 0.96}),
        recipe("Llama 8B LoRA", "h100", "bf16", 4, {8: 0.92, 32: 0.92}),
        recipe("Llama 8B LoRA", "h100", "fp8", 4, {8: 0.68}),
    ]


def torchtitan():
    """Compiled runs. The 8B's selective recomputation is taken as none."""

    def llama8(gpu, dtype, rates):
        return [
            in_layout("Llama 8B", gpu, dtype, scale, 2 * scale, rate, mbs=2, fsdp=True)
            for scale, rate in rates.items()
        ]

    large = {"tp": 8, "recompute": True}
    return [
        llama8("h100", "bf16", {8: 6667, 128: 6514}),
        llama8("h100", "fp8", {8: 8532, 128: 8380}),
        llama8("h200", "fp8", {32: 10938, 64: 10753}),
        [in_layout("Llama 70B", "h100", "fp8", 256, 512, 829, mbs=16, fsdp=True, **large)],
        [in_layout("Llama 405B", "h100", "fp8", 512, 256, 128, pp=8, virtual=2, **large)],
    ]


def bridge():
    """The rows in FP8 or MXFP8, for the models that we have."""
    rows = [
        ("Llama 70B", "h100", 64, 256, 1664, {"tp": 4, "pp": 8, "virtual": 5}),
        ("Llama 70B", "gb200", 64, 256, 4224, {"mbs": 2, "fsdp": True}),
        ("Llama 70B", "gb300", 64, 256, 5248, {"mbs": 2, "fsdp": True}),
        ("Llama 405B", "h100", 1024, 1536, 328, {"tp": 8, "pp": 8, "cp": 2, "virtual": 8}),
        ("Llama 405B", "gb200", 256, 1536, 864, {"tp": 4, "pp": 16, "virtual": 4}),
        ("Llama 405B", "gb300", 256, 1536, 1024, {"tp": 4, "pp": 8, "virtual": 4}),
        ("Qwen3 30B", "h100", 16, 1024, 8960, {"ep": 16}),
        ("Qwen3 30B", "b200", 8, 512, 27136, {"mbs": 4, "ep": 8}),
        ("Qwen3 30B", "gb200", 8, 512, 26112, {"mbs": 4, "ep": 8}),
        ("Qwen3 30B", "gb300", 8, 512, 31744, {"mbs": 8, "ep": 8}),
        ("Qwen3 235B", "h100", 256, 8192, 1712, {"tp": 2, "pp": 8, "virtual": 4, "ep": 32}),
        ("Qwen3 235B", "b200", 256, 8192, 3776, {"pp": 8, "ep": 8}),
        ("Qwen3 235B", "gb200", 256, 8192, 5680, {"pp": 8, "virtual": 3, "ep": 32}),
        ("Qwen3 235B", "gb300", 256, 8192, 6944, {"mbs": 2, "pp": 4, "virtual": 12, "ep": 32}),
    ]
    return [[in_layout(model, gpu, "fp8", *run, **layout)] for model, gpu, *run, layout in rows]


def searched(architecture, gpu, scale, batch, tflops, is_recomputed):
    """A row of Megatron's tables, in the layout that `layout=auto` chooses for its batch."""
    seq_len = architecture["n_positions"]
    shape = Shape.of(architecture)
    flops = shape.cost().flops(1, 1, seq_len)
    given = {}
    if is_recomputed:  # these TFLOPS count the second forward pass through the blocks
        flops += (flops - 6 * shape.vocabulary * shape.hidden) / 3
        given = {"recompute_layers": shape.layers}
    plain = spec_of(architecture, seq_len, gpu, "bf16", scale, global_batch_size=batch)
    options = ranked_layouts(plain, given, HARDWARE[gpu])
    if not options:
        return []
    step_s = planned_step_s(options[0].spec, HARDWARE[gpu], PretrainParams)
    name = f"GPT {shape.parameters / 1e9:.0f}B bf16 on {gpu.upper()}"
    return [Compared(name, scale, tflops * 1e12 / flops, batch * seq_len / step_s / scale)]


def megatron_2021():
    # Layers, hidden size, heads; GPUs, batch and TFLOPS.
    rows = [
        (24, 2304, 24, 32, 512, 137),
        (30, 3072, 32, 64, 512, 138),
        (36, 4096, 32, 128, 512, 142),
        (40, 6144, 48, 256, 1024, 135),
        (48, 8192, 64, 512, 1536, 138),
        (60, 10240, 80, 1024, 1792, 140),
        (80, 12288, 96, 1536, 2304, 148),
        (96, 16384, 128, 1920, 2160, 155),
        (105, 20480, 128, 2520, 2520, 163),
        (128, 25600, 160, 3072, 3072, 163),
    ]
    return [searched(gpt(*row[:3], 51200, 2048), "a100", *row[3:], True) for row in rows]


def megatron_2024():
    rows = [
        (24, 2048, 16, 48, 192, 408.8),
        (30, 4096, 32, 96, 192, 465.9),
        (32, 6144, 48, 192, 192, 489.1),
        (48, 7168, 56, 384, 192, 459.6),
        (84, 8192, 64, 768, 384, 419.7),
        (92, 10240, 80, 1536, 768, 420.5),
        (96, 12288, 96, 2304, 1152, 432.8),
        (96, 16384, 128, 3072, 1536, 474.4),
        (112, 18432, 144, 6144, 3072, 459.9),
    ]
    untied = {"tie_word_embeddings": False}
    return [searched(gpt(*row[:3], 131072, 4096) | untied, "h100", *row[3:], False) for row in rows]
