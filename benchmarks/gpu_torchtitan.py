"""torchtitan's side of gpu.py: its configuration for the work of the spec.json in LLMB_SPEC.

Written against its commit b5bcd76.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from torchtitan.components.data import (
    ConcatThenSplitPackingConfig,
    GrainDataLoader,
    HuggingFaceRandomAccessSource,
    SingleDatasetConfig,
)
from torchtitan.components.data.dataset import SampleProcessor, TextSequence
from torchtitan.config import CompileConfig
from torchtitan.models.llama3.config_registry import llama3_8b


class RandomDocument(SampleProcessor):
    """One that fills a sequence, so that attention within documents does the same work as ours."""

    @dataclass(kw_only=True, slots=True)
    class Config(SampleProcessor.Config):
        pass

    def __init__(self, config, *, context):
        self._length = context.max_context_length

    def __call__(self, sample, rng):
        tokens = rng.integers(100_000, size=self._length + 1)
        return TextSequence(input_ids=tokens[:-1], labels=tokens[1:])


def same_work():
    path = Path(os.environ["LLMB_SPEC"])
    spec = json.loads(path.read_text())
    params = spec["params"]
    config = llama3_8b()
    del config.model_spec.model.layers[spec["architecture"]["num_hidden_layers"] :]
    config.hf_assets_path = "tests/assets/tokenizer"
    config.dump_folder = str(path.parent)
    path.with_name("text.jsonl").write_text('{"text": ""}\n' * 64)
    source = HuggingFaceRandomAccessSource.Config(
        path="json",
        split="train",
        load_dataset_kwargs={"data_files": str(path.with_name("text.jsonl"))},
    )
    text = SingleDatasetConfig(source=source, processor=RandomDocument.Config())
    config.dataloader = GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=text))
    tokens = params["batch_size"] * params["seq_len"]
    config.training.steps = params["max_steps"]
    config.training.max_context_length = params["seq_len"]
    config.training.num_tokens_per_microbatch_per_dp_rank = tokens
    config.training.num_tokens_per_train_step = tokens * params["grad_accum"]
    config.compile = CompileConfig(enable=True)
    config.activation_checkpoint = None
    config.profiler.enable_profiling = False
    config.metrics.enable_tensorboard = False
    config.metrics.log_freq = 1
    return config
