"""Reading rows of OpenAI-style messages, glaive-function-calling-v2 and Hermes."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from conversation import Call, call_message, is_call, response_message, system_messages

from llmb_run.train.finetune.encoding import Message, chat_messages
from llmb_run.train.rows import BadRow, text_field

_GLAIVE_TURN = re.compile(r"(?:^|(?<=\s)|(?<=\|>))(USER|ASSISTANT|FUNCTION RESPONSE):\s*")
# The arguments sit in single quotes and may hold more of them, so take the outermost pair.
_GLAIVE_CALL = re.compile(r"""\{\s*"name":\s*"([^"]+)"\s*,\s*"arguments":\s*'(.*)'\s*\}""", re.S)
_HERMES_ROLES = {"human": "user", "gpt": "assistant", "system": "system", "tool": "tool"}


def conversation_of(fields: dict[str, Any]) -> list[Message]:
    """A row of any of the three layouts, as messages for Granite's template."""
    try:
        if fields.get("messages") is not None:
            return list(_openai(fields))
        if fields.get("conversations") is not None:
            return list(_hermes(fields))
        if fields.get("chat") is not None:
            return list(_glaive(fields))
    except (KeyError, TypeError, AttributeError) as error:
        raise BadRow(f"a turn lacks a field or has the wrong type ({error})") from None
    raise BadRow("it has none of `messages`, `conversations` and `chat`")


def _openai(fields: dict[str, Any]) -> Iterator[Message]:
    turns = list(fields["messages"])
    if not any(turn["role"] == "available_tools" for turn in turns):
        system = ""
        if turns and turns[0]["role"] == "system":
            system = turns.pop(0)["content"]
        yield from system_messages(_tools(fields), system)
    for turn in turns:
        if turn.get("tool_calls"):
            yield call_message([_call(call.get("function", call)) for call in turn["tool_calls"]])
        elif turn["role"] in ("tool", "function"):
            yield response_message(turn["content"])
        else:
            yield from chat_messages([turn])


def _hermes(fields: dict[str, Any]) -> Iterator[Message]:
    turns = [(_HERMES_ROLES[turn["from"]], turn["value"]) for turn in fields["conversations"]]
    prose = "\n".join(text for role, text in turns if role == "system")
    # The prose also has an empty pair of these tags, and a dummy call.
    listed = [text for text in _tagged("tools", prose) if text.startswith("[")]
    tools = _tools(fields)
    if not tools and listed:
        tools = _literal(listed[-1])
    yield from system_messages(tools, "" if tools else prose)
    for role, text in turns:
        if role == "tool":
            yield from map(response_message, _tagged("tool_response", text) or [text])
        elif role == "assistant" and "<tool_call>" in text:
            if not (blocks := _tagged("tool_call", text)):
                raise BadRow("a <tool_call> is never closed")
            yield call_message([_call(_literal(block)) for block in blocks])
        elif role != "system":
            yield {"role": role, "content": text}


def _glaive(fields: dict[str, Any]) -> Iterator[Message]:
    yield from system_messages(list(_objects_in(fields.get("system") or "")))
    _, *parts = _GLAIVE_TURN.split(text_field(fields, "chat"))
    for speaker, turn_text in zip(parts[::2], parts[1::2], strict=True):
        text = turn_text.replace("<|endoftext|>", "").strip()
        if speaker == "FUNCTION RESPONSE":
            yield response_message(text)
            continue
        prose, *calls = text.split("<functioncall>") if speaker == "ASSISTANT" else [text]
        if prose.strip():
            yield {"role": speaker.lower(), "content": prose.strip()}
        if calls:
            yield call_message([_glaive_call(call.strip()) for call in calls])


def _glaive_call(text: str) -> Call:
    quoted = _GLAIVE_CALL.fullmatch(text)
    if quoted is None:
        return _call(_literal(text))
    return _call({"name": quoted[1], "arguments": quoted[2].replace("\\'", "'")})


def _objects_in(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder(strict=False)
    start = text.find("{")
    while start >= 0:
        try:
            value, end = decoder.raw_decode(text, start)
        except ValueError:
            raise BadRow("a tool in `system` is not valid JSON") from None
        yield value
        start = text.find("{", end)


def _tools(fields: dict[str, Any]) -> list[Any]:
    tools = fields.get("tools") or []
    if isinstance(tools, str):
        tools = _literal(tools)
    return list(tools or [])


def _call(call: Any) -> Call:
    arguments = call.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _literal(arguments)
    parsed = {**call, "arguments": arguments}
    if not is_call(parsed):
        raise BadRow("a call has no name, or its arguments are not an object")
    return parsed


def _tagged(tag: str, text: str) -> list[str]:
    blocks = re.findall(rf"<{tag}>((?:(?!<{tag}>).)*?)</{tag}>", text, re.S)
    # Some rows spell the line breaks around a block as a backslash and an n.
    return [block.strip().removeprefix("\\n").removesuffix("\\n") for block in blocks]


def _literal(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except ValueError:
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError, MemoryError, RecursionError):
            raise BadRow(f"this is neither JSON nor a Python literal: {text[:60]!r}") from None
