"""Function-calling conversations in Granite 3.3's layout."""

import json
from collections.abc import Sequence
from typing import Any

from llmb_run.train.finetune.encoding import Message

CALL_MARK = "<|tool_call|>"
# Granite's template would otherwise write its own, with today's date in it.
SYSTEM = f"To use tools, reply with only {CALL_MARK} and a JSON list of calls."

Call = dict[str, Any]


def system_messages(tools: Sequence[Any], system: str = "") -> list[Message]:
    """The messages that open a conversation: the system prompt and the list of tools.

    The text is what Granite's template makes of `tools=`, but any template can render it.
    """
    messages = [{"role": "system", "content": f"{system}\n{SYSTEM}".strip()}]
    if tools:
        listed = json.dumps(list(tools), indent=4, ensure_ascii=False)
        messages.append({"role": "available_tools", "content": listed})
    return messages


def call_message(calls: Sequence[Call]) -> Message:
    """An assistant turn with these calls in its content, since the template drops `tool_calls`."""
    listed = [{"name": call["name"], "arguments": call["arguments"]} for call in calls]
    return {"role": "assistant", "content": CALL_MARK + json.dumps(listed, ensure_ascii=False)}


def response_message(result: Any) -> Message:
    """The turn that carries a tool's result."""
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    return {"role": "tool_response", "content": text}


def calls_in(text: str) -> list[Call] | None:
    """Parse a reply's calls. None unless it is the mark and a list of well-formed calls."""
    if not text.strip().startswith(CALL_MARK):
        return None
    try:
        calls = json.loads(text.strip().removeprefix(CALL_MARK))
    except ValueError:
        return None
    if isinstance(calls, list) and calls and all(map(is_call, calls)):
        return calls
    return None


def is_call(call: Any) -> bool:
    """Whether this has the form of a tool call."""
    return (
        isinstance(call, dict)
        and isinstance(call.get("name"), str)
        and isinstance(call.get("arguments"), dict)
    )
