"""NVIDIA's table of training speeds. `figures.csv` credits its source."""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path

SOURCE = "NVIDIA's performance summary for Megatron-Bridge"

# The table's task and model, by the key and size of NVIDIA's recipe.
_MODELS = {
    ("pretrain_deepseek-v3", "671b"): ("pretrain", "DeepSeekV3"),
    ("pretrain_gpt_oss", "120b"): ("pretrain", "GPT OSS 120B"),
    ("pretrain_kimi-k2", "1t"): ("pretrain", "Kimi_K2"),
    ("pretrain_llama3.1", "70b"): ("pretrain", "LLAMA3_70B"),
    ("pretrain_llama3.1", "405b"): ("pretrain", "LLAMA3.1_405B"),
    ("pretrain_nemotron_3", "30b"): ("pretrain", "Nemotron_3_Nano"),
    ("pretrain_nemotron_3", "120b"): ("pretrain", "Nemotron_3_Super"),
    ("pretrain_qwen3", "30b"): ("pretrain", "Qwen3_30B_a3B"),
    ("pretrain_qwen3", "235b"): ("pretrain", "Qwen3_235B_a22B"),
    ("finetune_llama3", "70b"): ("lora", "LLAMA3_70B"),
}


@dataclass(frozen=True)
class PublishedRow:
    """One published speed, and the settings that it was measured with."""

    # Of the NeMo container.
    release: str
    task: str
    model: str
    device: str
    scale: int
    precision: str
    global_batch_size: int
    micro_batch_size: int
    seq_len: int
    fsdp: int
    tp: int
    pp: int
    cp: int
    vp: int
    ep: int
    tokens_per_s_per_device: int
    tflops_per_device: int

    def describe(self) -> str:
        return f"{self.model} in {self.precision} on {self.scale} {self.device}, {self.release}"


@cache
def published_rows() -> list[PublishedRow]:
    lines = Path(__file__).with_name("figures.csv").read_text().splitlines()
    types = PublishedRow.__annotations__
    return [
        PublishedRow(**{name: types[name](text) for name, text in row.items()})
        for row in csv.DictReader(line for line in lines if not line.startswith("#"))
    ]


def rows_of_recipe(workload: str, model_size: str) -> list[PublishedRow]:
    """Return the rows of a recipe's model, in any release and on any device."""
    if (model := _MODELS.get((workload, model_size))) is None:
        return []
    return [row for row in published_rows() if (row.task, row.model) == model]
