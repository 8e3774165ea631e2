"""Megatron data, the schedule and the initialisation."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from llmb_run.contract.errors import UserError
from llmb_run.contract.megatron import read_layout
from llmb_run.train.data.corpus import MegatronCorpus, split_spans
from llmb_run.train.models.random_init import normal_region
from llmb_run.train.optimizer import Optimizer
from support.ranks import load_module

pytestmark = pytest.mark.train

TEXTS = ["Hello world", *(f"Document {n} is here." for n in range(9))]


@pytest.fixture
def prefix(tmp_path):
    from llmb_run.train.finetune.random_model import byte_tokenizer

    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    load_module("pretrain_gpt3", "build_tokens").build(
        tmp_path / "a.jsonl", tmp_path / "v1.0", "text", str(tmp_path / "tokenizer")
    )
    return tmp_path / "v1.0"


def test_a_pair_that_megatron_wrote(test_data):
    layout = read_layout(str(test_data / "data/megatron/tiny_text_document"))
    assert split_spans(layout, [1 / 3] * 3) == [range(3), range(3, 8), range(8, 10)]
    corpus = MegatronCorpus(layout, range(10), 4, 50257)
    assert [corpus.sample(n).tolist() for n in range(corpus.samples)] == [
        [15496, 995, 50256, 1, 2],
        [2, 3, 4, 50256, 40000],
    ]
    with pytest.raises(UserError, match="contains token id 50256"):
        MegatronCorpus(layout, range(10), 4, 1024).sample(0)


@pytest.mark.slow
def test_megatron_core_writes_the_same_bytes_and_we_read_its_int32(prefix, tmp_path):
    script = """
import sys, numpy, torch
torch.jit.script = lambda function: function  # its import wants this, which torch has dropped
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
ours = IndexedDataset(sys.argv[1])
for kind in ("uint16", "int32"):
    builder = IndexedDatasetBuilder(f"{kind}.bin", getattr(numpy, kind))
    for number in range(len(ours)):
        builder.add_item(torch.tensor(ours[number].tolist()))
        builder.end_document()
    builder.finalize(f"{kind}.idx")
"""
    done = subprocess.run(
        [sys.executable, "-c", script, prefix], cwd=tmp_path, capture_output=True, text=True
    )
    if "No module named 'megatron'" in done.stderr:
        pytest.skip("megatron-core is not installed")
    assert done.returncode == 0, done.stderr
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"uint16.{suffix}").read_bytes() == (
            tmp_path / f"v1.0.{suffix}"
        ).read_bytes()
    narrow, wide = (
        MegatronCorpus(read_layout(str(p)), range(100), 64, 999).sample(0)
        for p in (prefix, tmp_path / "int32")
    )
    assert np.array_equal(narrow, wide)


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("bin", lambda data: data[:-2], "v1.0.bin has 382 bytes"),
        ("bin", lambda data: data * 2, "another index"),
        ("idx", lambda data: data[:-8], "v1.0.idx is truncated"),
        ("idx", lambda data: b"", "not a Megatron index"),
    ],
)
def test_a_bad_pair_is_refused_before_submission(install, prefix, suffix, damage, message):
    path = prefix.with_name(f"v1.0.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert (
        message
        in install()
        .call(f"submit -w pretrain_gpt3_tiny --scale 1 --set dataset={prefix}", code=1)
        .err
    )


def test_training_on_a_split_corpus(task, prefix):
    ours = task(
        "pretrain_llama3.1", dataset=prefix, split="8,1,1", seq_len=16, max_steps=2, eval_iters=1
    )
    assert ours.run() == 0
    assert ours.data["tokens"] == sum(len(text) + 1 for text in TEXTS[:8])
    with pytest.raises(UserError, match="leaves no validation data"):
        task("pretrain_llama3.1", dataset=prefix, split="99,1").build()


def test_gpt3s_schedule(task):
    params = task("pretrain_gpt3", model_size="5b", tp=1).params
    rates = {
        step: params.learning_rate_at(step, 143051) for step in (1, 154, 155, 62066, 123977, 143051)
    }
    assert [rates[1], rates[154]] == pytest.approx([1.2e-4 / 154.97125, 1.2e-4 * 154 / 154.97125])
    assert list(rates.values())[2:] == pytest.approx([1.2e-4, 6.6e-5, 1.2e-5, 1.2e-5], rel=1e-5)


def test_gpt3s_initialisation_and_decay(task):
    parallel = task("pretrain_gpt3", strategy="ddp").build()
    weights = dict(parallel.model.named_parameters())
    assert weights["embedding.weight"].shape == (51200, 64)
    assert weights["blocks.0.mlp.up.weight"].std().item() == pytest.approx(0.006, rel=0.03)
    assert weights["blocks.1.mlp.out.weight"].std().item() == pytest.approx(
        0.006 / math.sqrt(4), rel=0.03
    )
    decayed, exempt = Optimizer(parallel, "fp32").adamw.param_groups
    assert (decayed["weight_decay"], exempt["weight_decay"], decayed["betas"]) == (
        0.1,
        0,
        (0.9, 0.95),
    )
    assert [{weight.dim() for weight in group["params"]} for group in (decayed, exempt)] == [
        {2},
        {1},
    ]


def test_a_shard_is_a_slice_of_the_whole():
    whole = normal_region(5, (0, 0), (100, 5000))
    assert torch.equal(normal_region(5, (31, 2040), (40, 2100)), whole[31:71, 2040:4140])
    assert not torch.equal(whole[:32, :2048], whole[32:64, :2048])
