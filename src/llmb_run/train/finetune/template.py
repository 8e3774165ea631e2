"""Applies a model's chat template, and probes which features it can render."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from llmb_run.contract.dataset.conversation import ASSISTANT, REASONING_KEYS, TOOL, USER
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
