"""Function-calling conversations in Granite 3.3's layout."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llmb_run.contract.dataset.conversation import TOOL, Conversation, Turn
from llmb_run.contract.dataset.values import as_json
from llmb_run.train.finetune.adapting import with_reasoning_inline
from llmb_run.train.finetune.encoding import Message

CALL_MARK = "<|tool_call|>"
# Granite's template would otherwise write its own, with today's date in it.
SYSTEM = f"To use tools, reply with only {CALL_MARK} and a JSON list of calls."

Call = dict[str, Any]


def to_granite_format(conversation: Conversation) -> Conversation:
    """Return the conversation with its tools, calls and results as plain text turns."""
    turns = list(conversation.turns)
    if not any(turn.role == "available_tools" for turn in turns):
        system = turns.pop(0).content if turns[0].role == "system" else ""
        opening = system_messages(conversation.tools, system)
        turns[:0] = [Turn(message["role"], message["content"]) for message in opening]
    return replace(conversation, turns=[_as_text_turn(turn) for turn in turns], tools=[])


def _as_text_turn(turn: Turn) -> Turn:
    if turn.role == TOOL:
        return Turn("tool_response", turn.content)
    if not turn.calls:
        return turn
    calls = [{"name": call.name, "arguments": call.arguments} for call in turn.calls]
    prose = with_reasoning_inline(turn).content.strip()
    return Turn(turn.role, prose + call_message(calls)["content"], learnt=turn.learnt)


def system_messages(tools: Sequence[Any], system: str = "") -> list[Message]:
    """Return the messages that open a conversation: the system prompt and the list of tools.

    The text matches what Granite's template renders for `tools=`, but works with any template.
    """
    messages = [{"role": "system", "content": f"{system}\n{SYSTEM}".strip()}]
    if tools:
        listed = json.dumps(list(tools), indent=4, ensure_ascii=False, default=str)
        messages.append({"role": "available_tools", "content": listed})
    return messages


def call_message(calls: Sequence[Call]) -> Message:
    """Return an assistant turn with the calls as content, as the template drops `tool_calls`."""
    return {"role": "assistant", "content": CALL_MARK + as_json(list(calls))}


def response_message(result: Any) -> Message:
    """Return the turn that carries a tool's result."""
    text = result if isinstance(result, str) else as_json(result)
    return {"role": "tool_response", "content": text}


def calls_in(text: str) -> list[Call] | None:
    """Parse a reply's calls. Return None unless it is CALL_MARK and a list of valid calls."""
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
