"""Greedy continuations, for evaluations."""

import copy
from collections.abc import Sequence
from typing import Any

_BATCH_SIZE = 8


def continuations(model: Any, tokenizer: Any, prompts: Sequence[str], length: int) -> list[str]:
    """Continue each prompt by up to `length` tokens, and return the text before the first EOS.

    Other special tokens are kept, since a tool call may start with one.
    """
    # A tokenizer may have no pad token, or one that the model has no embedding for. Change a copy,
    # since the caller may still save the original.
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = tokenizer.eos_token
    eos = tokenizer.eos_token_id
    texts = []
    for start in range(0, len(prompts), _BATCH_SIZE):
        batch = tokenizer(
            list(prompts[start : start + _BATCH_SIZE]),
            add_special_tokens=False,
            padding=True,
            padding_side="left",
            return_attention_mask=True,
            return_tensors="pt",
        ).to(model.device)
        output = model.generate(
            input_ids=batch["input_ids"],
            attention_mask=batch["attention_mask"],
            max_new_tokens=length,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=eos,
            pad_token_id=eos,
        )
        prompt_length = batch["input_ids"].shape[1]
        for tokens in output[:, prompt_length:].tolist():
            end = tokens.index(eos) if eos in tokens else len(tokens)
            texts.append(tokenizer.decode(tokens[:end]))
    return texts
