"""torchtitan's side of gpu.py: its configuration for the work of the spec.json in LLMB_SPEC.

Written against its commit b5bcd76.
"""

import json
import os
from dataclasses import replace
from pathlib import Path

from torchtitan.components.data import (
    ConcatThenSplitPackingConfig,
    GrainDataLoader,
    HuggingFaceRandomAccessSource,
)
from torchtitan.config import CompileConfig
from torchtitan.hf_datasets.text_datasets import DATASETS
from torchtitan.models.llama3.config_registry import llama3_8b


def same_work():
    path = Path(os.environ["LLMB_SPEC"])
    spec = json.loads(path.read_text())
    params, config = spec["params"], llama3_8b()
    del config.model_spec.model.layers[spec["architecture"]["num_hidden_layers"] :]
    config.hf_assets_path = "tests/assets/tokenizer"
    config.dump_folder = str(path.parent)
    source = HuggingFaceRandomAccessSource.Config(
        path="json",
        split="train",
        load_dataset_kwargs={"data_files": str(path.with_name("text.jsonl"))},
    )
    text = replace(DATASETS["c4_test"], source=source)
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
