"""Granite learns to call functions."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from conversation import Call, calls_in
from generate import conversations
from layouts import conversation_of

from llmb_run.contract.errors import UserError
from llmb_run.train.entry import main
from llmb_run.train.finetune.encoding import encode_chat, render
from llmb_run.train.finetune.examples import Example
from llmb_run.train.finetune.generation import continuations
from llmb_run.train.finetune.task import Fields, Finetune


class Granite(Finetune):
    flag_aliases = {
        "--processed_dataset_path": "dataset",
        "--model_name_or_path": "model",
        "--batch_size_per_device": "batch_size",
        "--gradient_accumulation_steps": "grad_accum",
        "--max_training_steps": "max_steps",
        "--max_seq_length": "seq_len",
        "--num_epochs": "epochs",
        "--use_qlora": {"adapter": "qlora"},
        "--use_fp8": {"dtype": "fp8"},
        "--no_fsdp": {"strategy": "ddp"},
    }

    def encode(self, fields: Fields) -> Example:
        return encode_chat(self.tokenizer, conversation_of(fields))

    def synthetic_rows(self) -> Iterator[Fields]:
        return ({"messages": messages} for messages in conversations(self.params.seed))

    def evaluate(self, model: Any, held_out: Sequence[Fields]) -> dict[str, float]:
        """Asks for each conversation's first call."""
        prompts, expected, longest = [], [], 0
        for messages in map(conversation_of, held_out):
            for number, message in enumerate(messages):
                if message["role"] == "assistant" and (calls := calls_in(message["content"])):
                    prompts.append(render(self.tokenizer, messages[:number], prompt=True))
                    expected.append(calls)
                    longest = max(longest, len(self.tokenizer.encode(message["content"])))
                    break
        if not prompts:
            raise UserError("No held-out example has a call. Raise eval_examples.")
        answers = continuations(model, self.tokenizer, prompts, longest + 16)
        made = [calls_in(answer) for answer in answers]
        exact = [_unordered(a or []) == _unordered(b) for a, b in zip(made, expected, strict=True)]
        return {
            "well_formed_calls": sum(calls is not None for calls in made) / len(made),
            "exact_calls": sum(exact) / len(made),
        }


def _unordered(calls: list[Call]) -> list[str]:
    return sorted(json.dumps(call, sort_keys=True) for call in calls)


if __name__ == "__main__":
    main(Granite)
