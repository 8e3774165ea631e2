"""Calls and tools that are written into a row's text: Hermes' tags, and glaive's transcripts."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llmb_run.contract.dataset.conversation import ASSISTANT, TOOL, Call, Turn
from llmb_run.contract.dataset.rows import BadRow
from llmb_run.contract.dataset.values import decoded_list, read_call

_GLAIVE_TURN = re.compile(r"(?:^|(?<=\s)|(?<=\|>))(USER|ASSISTANT|FUNCTION RESPONSE):\s*")
# The arguments sit in single quotes and may hold more of them, so take the outermost pair.
_GLAIVE_CALL = re.compile(r"""\{\s*"name":\s*"([^"]+)"\s*,\s*"arguments":\s*'(.*)'\s*\}""", re.S)


def tagged(tag: str, text: str) -> list[str]:
    """Return the text between each pair of these tags."""
    blocks = _pattern(tag).findall(text)
    # Some rows spell the line breaks around a block as a backslash and an n.
    return [block.strip().removeprefix("\\n").removesuffix("\\n") for block in blocks]


def split_calls(text: str) -> tuple[str, list[Call]]:
    """Return a reply's prose, and the calls in its `<tool_call>` tags."""
    if not (blocks := tagged("tool_call", text)):
        raise BadRow("a <tool_call> is never closed")
    calls = [read_call(call) for block in blocks for call in decoded_list(block, "a tool call")]
    prose = _pattern("tool_call").sub("", text).strip()
    return (prose if prose.replace("\\n", "").strip() else ""), calls


def split_function_call(text: str) -> tuple[str, list[Call]]:
    """Return the reasoning and the calls in a `function_call` message from LLaMA-Factory."""
    if "</tool_call>" in text:
        return split_calls(text)
    thought, closing, calls = text.partition("</think>")
    if not (closing and text.lstrip().startswith("<think>")):
        thought, closing, calls = "", "", text
    return thought + closing, [read_call(call) for call in decoded_list(calls, "a function_call")]


def hermes_tools(prompt: str) -> list[Any]:
    """Return the tools that a Hermes system prompt lists."""
    # The prompt also has an empty pair of these tags.
    lists = [text for text in tagged("tools", prompt) if text.startswith("[")]
    return decoded_list(lists[-1], "the list in <tools>") if lists else []


def glaive_tools(prompt: str) -> Iterator[Any]:
    """Yield the tools that a glaive system prompt lists."""
    decoder = json.JSONDecoder(strict=False)
    start = prompt.find("{")
    while start >= 0:
        try:
            value, end = decoder.raw_decode(prompt, start)
        except (ValueError, RecursionError):
            raise BadRow("a tool in `system` is not valid JSON") from None
        yield value
        start = prompt.find("{", end)


def glaive_turns(chat: str) -> Iterator[Turn]:
    """Yield the turns of a glaive transcript."""
    _, *parts = _GLAIVE_TURN.split(chat)
    if not parts:
        raise BadRow("`chat` has no turn that starts with USER: or ASSISTANT:")
    for speaker, turn_text in zip(parts[::2], parts[1::2], strict=True):
        text = turn_text.replace("<|endoftext|>", "").strip()
        if speaker == "FUNCTION RESPONSE":
            yield Turn(TOOL, text)
            continue
        prose, *calls = text.split("<functioncall>") if speaker == "ASSISTANT" else [text]
        if prose.strip():
            yield Turn(speaker.lower(), prose.strip())
        if calls:
            yield Turn(ASSISTANT, calls=tuple(_glaive_call(call.strip()) for call in calls))


def _glaive_call(text: str) -> Call:
    quoted = _GLAIVE_CALL.fullmatch(text)
    if quoted is None:
        return read_call(text)
    return read_call({"name": quoted[1], "arguments": quoted[2].replace("\\'", "'")})


def _pattern(tag: str) -> re.Pattern[str]:
    return re.compile(rf"<{tag}>((?:(?!<{tag}>).)*?)</{tag}>", re.S)
