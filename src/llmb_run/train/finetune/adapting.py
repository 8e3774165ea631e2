"""Adapts a conversation to a chat template, so that nothing in it is lost.

Whatever the template cannot render goes into the turns' text, using Hermes and Qwen tags.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from llmb_run.contract.dataset.conversation import (
    ASSISTANT,
    SYSTEM,
    TOOL,
    USER,
    Call,
    Conversation,
    Turn,
)
from llmb_run.contract.dataset.values import as_json, listed
from llmb_run.train.finetune.template import ChatTemplate


@dataclass(frozen=True)
class Chat:
    """The input of a chat template, and the indices of the supervised messages."""

    messages: list[dict[str, Any]]
    options: dict[str, Any]
    learnt: list[int]
    warnings: tuple[str, ...] = ()


def adapt(conversation: Conversation, template: ChatTemplate) -> Chat:
    """Return the messages and options that make this template render the whole conversation."""
    warnings = list(conversation.warnings)
    options = {}
    for name, value in conversation.options.items():
        if template.takes_option(name):
            options[name] = value
        else:
            warnings.append(f"the chat template has no {listed([name])} option, so it is ignored")
    turns = conversation.turns
    tools = [_wrapped(tool) for tool in conversation.tools]
    if tools and template.renders_tools:
        options["tools"] = tools
    elif tools:
        turns = _with_tools_listed(turns, tools)
        warnings.append("the chat template drops `tools`, so they go into the system prompt")
    turns = _in_known_roles(turns, template, warnings)
    messages = [_message(turn, template, warnings) for turn in turns]
    learnt = [number for number, turn in enumerate(turns) if turn.role == ASSISTANT and turn.learnt]
    return Chat(messages, options, learnt, tuple(warnings))


def with_reasoning_inline(turn: Turn) -> Turn:
    """Move the turn's reasoning to the start of its content, in <think> tags."""
    if not turn.reasoning:
        return turn
    content = f"<think>\n{turn.reasoning.strip()}\n</think>\n\n{turn.content}"
    return replace(turn, content=content, reasoning="")


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool in OpenAI's form, which templates expect. ShareGPT has only the function."""
    return tool if "function" in tool else {"type": "function", "function": tool}


def _with_tools_listed(turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
    listing = "\n".join(["<tools>", *map(as_json, tools), "</tools>"])
    if turns[0].role == SYSTEM:
        return [Turn(SYSTEM, f"{turns[0].content}\n\n{listing}"), *turns[1:]]
    return [Turn(SYSTEM, listing), *turns]


def _in_known_roles(turns: list[Turn], template: ChatTemplate, warnings: list[str]) -> list[Turn]:
    """Merge each turn whose role the template drops or rejects into a user turn."""
    known: list[Turn] = []
    previous_was_moved = False
    for number, turn in enumerate(turns):
        is_moved = not template.renders_role(turn.role, opens=number == 0)
        if is_moved:
            warnings.append(
                f"the chat template does not support a {listed([turn.role])} turn there, so its "
                "text goes into a user turn"
            )
            text = turn.content
            if turn.role == TOOL:
                text = f"<tool_response>\n{text}\n</tool_response>"
            turn = Turn(USER, text)
        # Most such templates require user and assistant turns to alternate.
        if (is_moved or previous_was_moved) and known and known[-1].role == turn.role == USER:
            known[-1] = Turn(USER, f"{known[-1].content}\n\n{turn.content}")
        else:
            known.append(turn)
        previous_was_moved = is_moved
    return known


def _message(turn: Turn, template: ChatTemplate, warnings: list[str]) -> dict[str, Any]:
    if turn.reasoning and not template.reasoning_key:
        turn = with_reasoning_inline(turn)
        warnings.append(
            "the chat template drops reasoning, so it goes into the reply, in <think> tags"
        )
    message: dict[str, Any] = {"role": turn.role, "content": turn.content}
    if turn.reasoning and template.reasoning_key:
        message[template.reasoning_key] = turn.reasoning
    if turn.calls and template.arguments_type:
        message["tool_calls"] = [_call(call, template.arguments_type) for call in turn.calls]
    elif turn.calls:
        message["content"] = "\n".join(_lines_with_calls(turn))
        warnings.append(
            "the chat template drops `tool_calls`, so they go into the reply, in <tool_call> tags"
        )
    if turn.tool_name:
        message["name"] = turn.tool_name
    if turn.call_id:
        message["tool_call_id"] = turn.call_id
    return message


def _call(call: Call, arguments_type: type) -> dict[str, Any]:
    arguments = call.arguments if arguments_type is dict else as_json(call.arguments)
    entry = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    return {"id": call.id, **entry} if call.id else entry


def _lines_with_calls(turn: Turn) -> Iterator[str]:
    if turn.content.strip():
        yield turn.content.rstrip()
    for call in turn.calls:
        yield "<tool_call>"
        yield as_json({"name": call.name, "arguments": call.arguments})
        yield "</tool_call>"
