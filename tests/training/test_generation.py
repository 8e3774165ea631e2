"""Greedy continuations of prompts of different lengths."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from llmb_run.train.finetune.generation import continuations
from llmb_run.train.finetune.random_model import byte_tokenizer

pytestmark = pytest.mark.train

PROMPTS = ["a" + "bc" * count for count in range(10)]


@pytest.mark.parametrize("pad_token", ["</s>", None, "<beyond the embedding>"])
def test_a_batch_continues_as_each_prompt_does_alone(pad_token):
    tokenizer = byte_tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.5,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config).eval()
    tokenizer.pad_token = None
    if pad_token:
        tokenizer.add_special_tokens({"pad_token": pad_token})

    alone = [continuations(model, tokenizer, [prompt], 6)[0] for prompt in PROMPTS]
    assert len(set(alone)) > 1
    assert continuations(model, tokenizer, PROMPTS, 6) == alone
    assert (tokenizer.pad_token, tokenizer.padding_side) == (pad_token, "right")
