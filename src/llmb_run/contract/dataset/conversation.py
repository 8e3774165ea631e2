"""The types that a row is read into, whatever its layout."""

from dataclasses import dataclass, field
from typing import Any

SYSTEM = "system"
USER = "user"
ASSISTANT = "assistant"
TOOL = "tool"
# Where data sets and templates keep a message's reasoning.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Call:
    """One call of a tool."""

    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    """One message of a conversation."""

    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    # False for an assistant turn that is only context. Other roles are never trained on.
    learnt: bool = True
    # For a tool's result: the tool's name, and the call that it answers.
    tool_name: str | None = None
    call_id: str | None = None


@dataclass(frozen=True)
class Conversation:
    """A row that goes through the model's chat template."""

    turns: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)
    # Variables for the template, such as `enable_thinking`.
    options: dict[str, Any] = field(default_factory=dict)
    # Warnings about parts of the row that are changed or not trained on.
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class PlainText:
    """A row that needs no chat template. Only the completion is trained on."""

    prompt: str
    completion: str
    warnings: tuple[str, ...] = ()
