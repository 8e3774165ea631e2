"""Reading a row's messages: a list in OpenAI's or ShareGPT's format, or text with tags.

Hermes writes calls and tools into the text with tags, and glaive writes whole transcripts.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from llmb_run.contract.dataset.conversation import (
    ASSISTANT,
    REASONING_KEYS,
    SYSTEM,
    TOOL,
    USER,
    Call,
    Turn,
)
from llmb_run.contract.dataset.rows import BadRow
from llmb_run.contract.dataset.values import (
    as_json,
    decoded_list,
    decoded_object,
    is_empty,
    is_off,
    listed,
    read_call,
)

# The speaker whose text is a call.
_CALLER = "function_call"
_ROLES = {
    **dict.fromkeys(["system", "developer"], SYSTEM),
    **dict.fromkeys(["user", "human"], USER),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai"], ASSISTANT),
    **dict.fromkeys([_CALLER, "tool_call"], ASSISTANT),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], TOOL),
}
# Roles that Granite's template takes as they are.
_GRANITE_ROLES = ("available_tools", "tool_response")
_WEIGHT_KEYS = ("train", "training", "weight", "loss_weight")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA_PARTS = ("image", "audio", "video", "file", "document")
_GLAIVE_TURN = re.compile(r"(?:^|(?<=\s)|(?<=\|>))(USER|ASSISTANT|FUNCTION RESPONSE):\s*")
# The arguments sit in single quotes and may hold more of them, so take the outermost pair.
_GLAIVE_CALL = re.compile(r"""\{\s*"name":\s*"([^"]+)"\s*,\s*"arguments":\s*'(.*)'\s*\}""", re.S)


@dataclass
class _Body:
    """A message's content, collected from its keys and its content parts."""

    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    part_flags: list[bool] = field(default_factory=list)


class MessageReader:
    """Reads the messages of one row, and records in `warnings` what it has to leave out."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        # Whether Arrow has filled in missing keys with null, as it does for keys that other rows
        # have.
        self.null_filled = False

    def turns(self, value: Any, column: str) -> list[Turn]:
        """Return the turns in a column's value."""
        items = decoded_list(value, f"`{column}`")
        self.null_filled = self.null_filled or any(map(_is_null_filled, items))
        messages = [decoded_object(item, f"a message in `{column}`") for item in items]
        return [turn for message in messages for turn in self._turns_of(message)]

    def _turns_of(self, message: dict[str, Any]) -> Iterator[Turn]:
        """Yield a message's turns. Keys are removed as they are read, so unused ones remain."""
        is_sharegpt = "role" not in message
        speaker = _speaker(message)
        role = self._role(speaker, is_sharegpt)
        body = self._body(message, role)
        if speaker in (_CALLER, "tool_call") and not body.calls:
            body.content, body.calls = _split_function_call(body.content)
        elif is_sharegpt and role == ASSISTANT and "<tool_call>" in body.content:
            body.content, calls = _split_calls(body.content)
            body.calls += calls
        if role != ASSISTANT and (body.calls or body.reasoning):
            raise BadRow(
                f"a {role} message has tool calls or reasoning, which only an assistant message "
                "may have"
            )
        learnt = self._is_learnt(message, role, body)
        if role == TOOL:
            name = _optional_text(message.pop("name", None))
            call_id = _optional_text(message.pop("tool_call_id", None))
            results = tagged("tool_response", body.content) if is_sharegpt else []
            for result in results or [body.content]:
                yield Turn(TOOL, result, tool_name=name, call_id=call_id)
        else:
            yield Turn(role, body.content, body.reasoning, tuple(body.calls), learnt)
        if unused := [key for key, item in message.items() if key != "id" and not is_empty(item)]:
            self.warnings.append(f"{listed(unused)} of a message is not used")

    def _role(self, speaker: str, is_sharegpt: bool) -> str:
        if speaker in _ROLES:
            return _ROLES[speaker]
        if is_sharegpt:
            raise BadRow(
                f"the speaker {listed([speaker])} is unknown. Set `from` to human, gpt, system, "
                "function_call or observation"
            )
        if speaker not in _GRANITE_ROLES:
            self.warnings.append(
                f"the role {listed([speaker])} is unknown, so it is not trained on"
            )
        return speaker

    def _body(self, message: dict[str, Any], role: str) -> _Body:
        body = _Body()
        content = _pop_first(message, "content", "value", "text", "refusal")
        if content is None and role != ASSISTANT:
            raise BadRow(f"a {role} message has no `content` or `value`")
        if role == TOOL and not isinstance(content, str) and not _is_text_parts(content):
            body.content = as_json(content)
        else:
            body.content = self._text(content, body)
        reasoning = self._text(_pop_first(message, *REASONING_KEYS), body)
        body.reasoning += reasoning
        calls = _pop_first(message, "tool_calls", "function_call")
        for value in [] if is_empty(calls) else decoded_list(calls, "`tool_calls`"):
            body.calls.append(call := read_call(value, self.null_filled))
            if self.null_filled and call != read_call(value):
                self.warnings.append(
                    "null arguments of a call are left out, since Arrow adds them. To keep one, "
                    "store `arguments` as JSON text"
                )
        return body

    def _text(self, content: Any, body: _Body) -> str:
        """Return the text of a message's content, and add its other parts to `body`."""
        if content is None:
            return ""
        if isinstance(content, str | int | float):
            return str(content)
        parts = content if isinstance(content, list) else [content]
        return "".join(part if isinstance(part, str) else self._part(part, body) for part in parts)

    def _part(self, value: Any, body: _Body) -> str:
        part = decoded_object(value, "a part of a message's content")
        kind = str(part.get("type", "text"))
        if any(medium in kind for medium in _MEDIA_PARTS):
            self.warnings.append(
                f"{listed([kind])} parts are left out, since only text is trained on"
            )
            return ""
        body.part_flags.append(not any(is_off(part.get(key)) for key in _WEIGHT_KEYS))
        text = _pop_first(part, "text", "value", "content", kind)
        if kind == "tool_call":
            body.calls.append(read_call(text))
        elif kind in REASONING_KEYS and isinstance(text, str):
            body.reasoning += text
        elif kind in _TEXT_PARTS and isinstance(text, str):
            return text
        elif kind in (*_TEXT_PARTS, *REASONING_KEYS):
            raise BadRow("a part of a message's content has no `text`")
        else:
            raise BadRow(f"a message has a part of the unknown type {listed([kind])}")
        return ""

    def _is_learnt(self, message: dict[str, Any], role: str, body: _Body) -> bool:
        flags = {key: message.pop(key) for key in _WEIGHT_KEYS if key in message}
        learnt = not any(map(is_off, flags.values()))
        if role != ASSISTANT:
            if flags and learnt:
                self.warnings.append(
                    f"{listed(flags)} of a {role} message is not used: only replies are trained on"
                )
            return True
        if not learnt or (body.part_flags and not any(body.part_flags)):
            return False
        if weights := [key for key, flag in flags.items() if not _is_one(flag)]:
            self.warnings.append(f"a message's {listed(weights)} counts as 1 unless it is 0")
        if not all(body.part_flags):
            self.warnings.append(
                "`train` or `weight` of a content part is not used: a reply is trained on as a "
                "whole"
            )
        if not (body.content.strip() or body.reasoning.strip() or body.calls):
            self.warnings.append("an empty reply is not trained on")
            return False
        return True


def _speaker(message: dict[str, Any]) -> str:
    keys = list(message)
    speaker = _pop_first(message, "role", "from")
    if not isinstance(speaker, str):
        raise BadRow(f"a message has no `role` or `from`, only {listed(keys) or 'nulls'}")
    return speaker.strip().lower()


def _pop_first(message: dict[str, Any], *keys: str) -> Any:
    """Remove and return the first of these keys that is not empty, or else the first present."""
    present = [key for key in keys if key in message]
    filled = [key for key in present if not is_empty(message[key])]
    return message.pop((filled or present)[0]) if present else None


def _optional_text(value: Any) -> str | None:
    return None if is_empty(value) else str(value)


def _is_one(flag: Any) -> bool:
    return str(flag).strip().lower() in ("true", "1", "1.0")


def _is_text_parts(content: Any) -> bool:
    """Whether a tool's result is a list of content parts, as opposed to data."""
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content)
    )


def _is_null_filled(message: Any) -> bool:
    """Whether a user message has null tool calls, which shows that Arrow wrote it."""
    return (
        isinstance(message, dict)
        and message.get("role", message.get("from")) in ("user", "human")
        and any(key in message and message[key] is None for key in ("tool_calls", _CALLER))
    )


def tagged(tag: str, text: str) -> list[str]:
    """Return the text between each pair of these tags."""
    blocks = _pattern(tag).findall(text)
    # Some rows spell the line breaks around a block as a backslash and an n.
    return [block.strip().removeprefix("\\n").removesuffix("\\n") for block in blocks]


def _split_calls(text: str) -> tuple[str, list[Call]]:
    """Return a reply's prose, and the calls in its `<tool_call>` tags."""
    if not (blocks := tagged("tool_call", text)):
        raise BadRow("a <tool_call> is never closed")
    calls = [read_call(call) for block in blocks for call in decoded_list(block, "a tool call")]
    prose = _pattern("tool_call").sub("", text).strip()
    return (prose if prose.replace("\\n", "").strip() else ""), calls


def _split_function_call(text: str) -> tuple[str, list[Call]]:
    """Return the reasoning and the calls in a `function_call` message from LLaMA-Factory."""
    if "</tool_call>" in text:
        return _split_calls(text)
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
