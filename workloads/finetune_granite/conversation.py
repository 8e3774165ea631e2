"""Function-calling conversations in Granite 3.3's layout."""

import json
from collections.abc import Sequence
from typing import Any

from llmb_run.train.finetune.encoding import Message

CALL_MARK = "<|tool_call|>"
# Granite's template would otherwise write its own, with today's date in it.
SYSTEM = f"To use tools, reply with only {CALL_MARK} and a JSON list of calls."

Call = dict[str, Any]


def opening(tools: Sequence[Any], system: str = "") -> list[Message]:
    """The same text as Granite's template makes of `tools=`, but any template renders it."""
    messages = [{"role": "system", "content": f"{system}\n{SYSTEM}".strip()}]
    if tools:
        listed = json.dumps(list(tools), indent=4, ensure_ascii=False)
        messages.append({"role": "available_tools", "content": listed})
    return messages


def calling(calls: Sequence[Call]) -> Message:
    """In the content, since the template drops a message's `tool_calls` without a word."""
    listed = [{"name": call["name"], "arguments": call["arguments"]} for call in calls]
    return {"role": "assistant", "content": CALL_MARK + json.dumps(listed, ensure_ascii=False)}


def responding(result: Any) -> Message:
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    return {"role": "tool_response", "content": text}


def calls_in(text: str) -> list[Call] | None:
    """None unless the text is the mark and a list of calls, each with a name and arguments."""
    if not text.strip().startswith(CALL_MARK):
        return None
    try:
        calls = json.loads(text.strip().removeprefix(CALL_MARK))
    except ValueError:
        return None
    return calls if isinstance(calls, list) and calls and all(map(is_call, calls)) else None


def is_call(call: Any) -> bool:
    return (
        isinstance(call, dict)
        and isinstance(call.get("name"), str)
        and isinstance(call.get("arguments"), dict)
    )
