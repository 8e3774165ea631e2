"""Applying a model's chat template, and adapting a conversation to it so that nothing is lost."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from llmb_run.contract.dataset.conversation import (
    ASSISTANT,
    REASONING_KEYS,
    SYSTEM,
    TOOL,
    USER,
    Call,
    Conversation,
    Turn,
)
from llmb_run.contract.dataset.values import as_json, listed
from llmb_run.contract.errors import UserError
from llmb_run.train.rows import BadRow

Messages = Sequence[Mapping[str, Any]]

_PROBE = "llmbprobe"
_REQUEST = {"role": USER, "content": "request"}
_REPLY = {"role": ASSISTANT, "content": "reply"}
# Mistral's template rejects an id of any other length.
_CALL_ID = "call00000"
# transformers passes these to the template by itself.
_OWN_VARIABLES = ("messages", "conversations")


class ChatTemplate:
    """A tokenizer's chat template. Most templates silently drop what they do not support."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                f"{tokenizer.name_or_path} has no chat template. Use an instruct model, or rows "
                "of `text`, or of `prompt` and `completion` with prompt_completion=plain."
            )
        self.tokenizer = tokenizer
        self.source = str(tokenizer.chat_template)
        self._roles: dict[tuple[str, bool], bool] = {}

    def render(
        self, messages: Messages, options: Mapping[str, Any] | None = None, prompt: bool = False
    ) -> str:
        """Render the messages. With `prompt`, the text ends by opening an assistant turn."""
        from jinja2 import TemplateError

        if not messages:
            raise BadRow("it has no messages")
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    list(messages), tokenize=False, add_generation_prompt=prompt, **(options or {})
                )
            )
        # Jinja propagates Python errors, such as the TypeError from adding a list to a string.
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise BadRow(f"the chat template rejects it: {error}") from None

    def takes_option(self, name: str) -> bool:
        """Whether the template has this variable, and a row may set it."""
        arguments = inspect.signature(self.tokenizer.apply_chat_template).parameters
        is_reserved = name in _OWN_VARIABLES or (name in arguments and name != "documents")
        return not is_reserved and bool(re.search(rf"\b{re.escape(name)}\b", self.source))

    def renders_role(self, role: str, opens: bool) -> bool:
        """Whether a turn of this role is rendered, as the first turn (`opens`) or a later one."""
        key = (role, opens)
        if key not in self._roles:
            turn = {"role": role, "content": _PROBE}
            messages: Messages
            if opens:
                messages = [turn, _REQUEST, _REPLY]
            elif role == TOOL:
                result = turn | {"name": "tool", "tool_call_id": _CALL_ID}
                call = _call_turn(self.arguments_type, "value") if self.arguments_type else _REPLY
                messages = [_REQUEST, call, result, _REPLY]
            else:
                messages = [_REQUEST, _REPLY, turn, _REPLY]
            self._roles[key] = role in (USER, ASSISTANT) or self._shows_probe(messages)
        return self._roles[key]

    @cached_property
    def renders_tools(self) -> bool:
        """Whether the template renders the list of tools."""
        schema = {"type": "object", "properties": {}, "required": []}
        function = {"name": _PROBE, "description": "A tool.", "parameters": schema}
        tools = [{"type": "function", "function": function}]
        return self._shows_probe([_REQUEST, _REPLY], {"tools": tools})

    @cached_property
    def arguments_type(self) -> type | None:
        """The type expected for a call's arguments: dict, str (JSON), or None if unsupported."""
        for kind in (dict, str):
            if self._shows_probe([_REQUEST, _call_turn(kind, _PROBE)]):
                return kind
        return None

    @cached_property
    def reasoning_key(self) -> str | None:
        """The message key that the template reads reasoning from, if any."""
        for key in REASONING_KEYS:
            if self._shows_probe([_REQUEST, _REPLY | {key: _PROBE}]):
                return key
        return None

    def _shows_probe(self, messages: Messages, options: Mapping[str, Any] | None = None) -> bool:
        try:
            return _PROBE in self.render(messages, options)
        except BadRow:
            return False


def template_of(tokenizer: Any) -> ChatTemplate:
    """Return the tokenizer's current template, with its cached probe results."""
    return _template_of(tokenizer, str(tokenizer.chat_template))


@lru_cache(maxsize=4)
def _template_of(tokenizer: Any, source: str) -> ChatTemplate:
    return ChatTemplate(tokenizer)


def _call_turn(arguments_type: type, value: str) -> dict[str, Any]:
    arguments = {"key": value}
    function = {
        "name": "tool",
        "arguments": arguments if arguments_type is dict else json.dumps(arguments),
    }
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return {"role": ASSISTANT, "content": "", "tool_calls": [call]}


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
