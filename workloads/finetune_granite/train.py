"""Granite learns to call functions."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from conversation import CALL_MARK, Call, calls_in, to_granite_format
from generate import conversations

from llmb_run.contract.dataset.conversation import Conversation, PlainText
from llmb_run.contract.errors import UserError
from llmb_run.train.entry import main
from llmb_run.train.finetune.chat import ChatFinetune
from llmb_run.train.finetune.encoding import render_prompt
from llmb_run.train.finetune.generation import continuations
from llmb_run.train.finetune.task import Fields


class Granite(ChatFinetune):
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

    def read(self, fields: Fields) -> Conversation | PlainText:
        content = super().read(fields)
        return to_granite_format(content) if isinstance(content, Conversation) else content

    def synthetic_rows(self) -> Iterator[Fields]:
        return ({"messages": messages} for messages in conversations(self.params.seed))

    def evaluate(self, model: Any, held_out: Sequence[Fields]) -> dict[str, float]:
        """Ask for each conversation's first call, and score the form and content of the replies."""
        prompts = []
        expected = []
        longest = 0
        for content in map(self.read, held_out):
            if isinstance(content, PlainText):
                continue
            for number, turn in enumerate(content.turns):
                # Text before the call goes into the prompt, so that only the call is scored.
                prose, mark, listed = turn.content.partition(CALL_MARK)
                if turn.role == "assistant" and (calls := calls_in(mark + listed)):
                    earlier = replace(content, turns=content.turns[:number])
                    prompts.append(render_prompt(self.tokenizer, earlier) + prose)
                    expected.append(calls)
                    longest = max(longest, len(self.tokenizer.encode(mark + listed)))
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
