"""Generate function-calling examples, and save them tokenised for `datasets.load_from_disk`."""

import argparse
import itertools
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from conversation import calling, opening, responding

from llmb_run.contract.errors import UserError
from llmb_run.train.finetune.encoding import IGNORED, Message, encode_chat
from llmb_run.train.hub import explained, fetch_model

_KINDS = {"call": 4, "parallel": 2, "result": 2, "small talk": 1, "no such tool": 1}
_TYPES = {str: "string", int: "integer"}


def conversations(seed: int) -> Iterator[list[Message]]:
    book = yaml.safe_load(Path(__file__).with_name("tools.yaml").read_bytes())
    tools, dice = book["tools"], random.Random(seed)
    while True:
        [kind] = dice.choices(list(_KINDS), list(_KINDS.values()))
        absent, *offered = dice.sample(list(tools), dice.randint(2, 3))
        messages = opening([_schema(name, tools[name]) for name in offered])
        if kind == "small talk":
            request, answer = dice.choice(book["small_talk"])
        else:
            names = dice.choices(offered, k=2 if kind == "parallel" else 1)
            names = [absent] if kind == "no such tool" else names
            calls = [{"name": n, "arguments": _drawn(tools[n]["arguments"], dice)} for n in names]
            request = " ".join(_worded(tools[call["name"]], call, dice) for call in calls)
            answer = "I have no tool for that."
        messages.append({"role": "user", "content": request})
        if kind in ("call", "parallel", "result"):
            messages.append(calling(calls))
        if kind == "result":
            result = _drawn(tools[names[0]]["result"], dice)
            messages.append(responding(result))
            answer = tools[names[0]]["answer"].format(**calls[0]["arguments"], **result)
        if kind not in ("call", "parallel"):
            messages.append({"role": "assistant", "content": answer})
        yield messages


def _schema(name: str, tool: dict[str, Any]) -> dict[str, Any]:
    properties = {
        key: {"type": _TYPES[type(values[0])]} for key, values in tool["arguments"].items()
    }
    parameters = {"type": "object", "properties": properties}
    return {"name": name, "description": tool["about"], "parameters": parameters}


def _drawn(choices: dict[str, list[Any]], dice: random.Random) -> Any:
    drawn: dict[str, Any] = {}
    for name, values in choices.items():
        drawn[name] = dice.choice([value for value in values if value not in drawn.values()])
    return drawn


def _worded(tool: dict[str, Any], call: dict[str, Any], dice: random.Random) -> str:
    return str(dice.choice(tool["requests"]).format(**call["arguments"]))


def _tokenised(tokenizer: Any, seed: int, count: int, length: int) -> Iterator[dict[str, Any]]:
    for messages in itertools.islice(conversations(seed), 50 * count):
        example = encode_chat(tokenizer, messages)
        if len(example.tokens) <= length:
            pairs = zip(example.tokens, example.supervised, strict=True)
            yield {
                "input_ids": example.tokens,
                "attention_mask": [1] * len(example.tokens),
                "labels": [token if supervised else IGNORED for token, supervised in pairs],
                "messages": messages,
            }


def save(folder: Path, count: int, tokenizer_name: str, length: int, seed: int) -> None:
    from datasets import Dataset
    from transformers import AutoTokenizer

    if count < 1:
        raise UserError("--num_examples must be at least 1.")
    with explained("tokenizer of", tokenizer_name):
        tokenizer = AutoTokenizer.from_pretrained(fetch_model(tokenizer_name, weights=False))
    rows = list(itertools.islice(_tokenised(tokenizer, seed, count, length), count))
    if len(rows) < count:
        raise UserError(f"Too few examples fit in {length} tokens. Raise --max_seq_length.")
    Dataset.from_list(rows).save_to_disk(folder)
    print(f"Saved {count} examples. Train on them with --set dataset={folder}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_path", type=Path, required=True)
    parser.add_argument("--num_examples", type=int, default=25)
    parser.add_argument("--tokenizer_name_or_path", default="ibm-granite/granite-3.3-2b-instruct")
    parser.add_argument("--max_seq_length", type=int, default=512)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    try:
        save(*vars(flags).values())
    except (UserError, OSError) as error:
        sys.exit(f"ERROR: {error}")
