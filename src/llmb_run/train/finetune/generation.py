"""Greedy continuations, for evaluations."""

from collections.abc import Sequence
from typing import Any

import torch

_BATCH = 8


def continuations(model: Any, tokenizer: Any, prompts: Sequence[str], length: int) -> list[str]:
    """Special tokens other than the end are kept: a tool call may start with one."""
    end, texts = tokenizer.eos_token_id, []
    for start in range(0, len(prompts), _BATCH):
        rows = tokenizer(list(prompts[start : start + _BATCH]), add_special_tokens=False)[
            "input_ids"
        ]
        width = max(map(len, rows))
        tokens = torch.tensor([[end] * (width - len(row)) + row for row in rows])
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
        output = model.generate(
            input_ids=tokens.to(model.device),
            attention_mask=mask.to(model.device),
            max_new_tokens=length,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=end,
            pad_token_id=end,
        )
        for row in output[:, width:].tolist():
            texts.append(tokenizer.decode(row[: row.index(end)] if end in row else row))
    return texts
