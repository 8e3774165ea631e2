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
    """Trains on conversations in which the assistant calls tools."""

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
        """Ask for each conversation's first call, and score the form and content of the replies."""
        prompts = []
        expected = []
        longest = 0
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
        well_formed = exact = 0
        for answer, expected_calls in zip(answers, expected, strict=True):
            if calls := calls_in(answer):
                well_formed += 1
                if _unordered(calls) == _unordered(expected_calls):
                    exact += 1
        return {
            "well_formed_calls": well_formed / len(answers),
            "exact_calls": exact / len(answers),
        }


def _unordered(calls: list[Call]) -> list[str]:
    return sorted(json.dumps(call, sort_keys=True) for call in calls)


if __name__ == "__main__":
    main(Granite)
