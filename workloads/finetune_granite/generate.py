"""Generate function-calling examples, and save them tokenised for `datasets.load_from_disk`."""

import argparse
import itertools
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from conversation import call_message, response_message, system_messages

from llmb_run.contract.errors import UserError
from llmb_run.train.finetune.encoding import IGNORED, Message, encode_chat
from llmb_run.train.hub import explained, fetch_model

_KIND_WEIGHTS = {"call": 4, "parallel": 2, "result": 2, "small talk": 1, "no such tool": 1}
_JSON_TYPES = {str: "string", int: "integer"}


def conversations(seed: int) -> Iterator[list[Message]]:
    """Yield endless conversations about the tools in tools.yaml, determined by the seed."""
    catalogue = yaml.safe_load(Path(__file__).with_name("tools.yaml").read_bytes())
    tools = catalogue["tools"]
    rng = random.Random(seed)
    while True:
        [kind] = rng.choices(list(_KIND_WEIGHTS), list(_KIND_WEIGHTS.values()))
        absent, *offered = rng.sample(list(tools), rng.randint(2, 3))
        messages = system_messages([_schema(name, tools[name]) for name in offered])
        if kind == "small talk":
            request, answer = rng.choice(catalogue["small_talk"])
        else:
            names = rng.choices(offered, k=2 if kind == "parallel" else 1)
            if kind == "no such tool":
                names = [absent]
            calls = [
                {"name": name, "arguments": _draw_distinct(tools[name]["arguments"], rng)}
                for name in names
            ]
            request = " ".join(_request_for(tools[call["name"]], call, rng) for call in calls)
            answer = "I have no tool for that."
        messages.append({"role": "user", "content": request})
        if kind in ("call", "parallel", "result"):
            messages.append(call_message(calls))
        if kind == "result":
            result = _draw_distinct(tools[names[0]]["result"], rng)
            messages.append(response_message(result))
            answer = tools[names[0]]["answer"].format(**calls[0]["arguments"], **result)
        if kind not in ("call", "parallel"):
            messages.append({"role": "assistant", "content": answer})
        yield messages


def _schema(name: str, tool: dict[str, Any]) -> dict[str, Any]:
    properties = {
        key: {"type": _JSON_TYPES[type(values[0])]} for key, values in tool["arguments"].items()
    }
    parameters = {"type": "object", "properties": properties}
    return {"name": name, "description": tool["about"], "parameters": parameters}


def _draw_distinct(choices: dict[str, list[Any]], rng: random.Random) -> Any:
    drawn: dict[str, Any] = {}
    for name, values in choices.items():
        drawn[name] = rng.choice([value for value in values if value not in drawn.values()])
    return drawn


def _request_for(tool: dict[str, Any], call: dict[str, Any], rng: random.Random) -> str:
    return str(rng.choice(tool["requests"]).format(**call["arguments"]))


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
    """Save `count` tokenised conversations of at most `length` tokens each."""
    from datasets import Dataset
    from transformers import AutoTokenizer

    if count < 1:
        raise UserError("--num_examples must be at least 1.")
    with explained("tokenizer of", tokenizer_name):
        tokenizer = AutoTokenizer.from_pretrained(
            fetch_model(tokenizer_name, weights=False), trust_remote_code=False
        )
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
        save(
            flags.output_path,
            flags.num_examples,
            flags.tokenizer_name_or_path,
            flags.max_seq_length,
            flags.seed,
        )
    except (UserError, OSError) as error:
        sys.exit(f"ERROR: {error}")
