"""From text to examples. What is supervised is decided by position, never by token id."""

from collections.abc import Sequence
from typing import Any

from llmb_run.contract.errors import UserError
from llmb_run.train.finetune.examples import Example
from llmb_run.train.rows import BadRow

Message = dict[str, str]
IGNORED = -100
_MARK = "\x00content\x00"


def encode_chat(tokenizer: Any, messages: Sequence[Message]) -> Example:
    """Encode a chat. Each assistant turn is supervised, through its end-of-turn token."""
    text = render(tokenizer, messages)
    spans = [
        _assistant_span(tokenizer, messages, number, text)
        for number, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    # The template has put in any BOS.
    encoded = _tokenise(tokenizer, text, add_special_tokens=False, return_offsets_mapping=True)
    supervised = [
        any(start < last and first < end for first, last in spans)
        for start, end in encoded["offset_mapping"]
    ]
    return Example(encoded["input_ids"], supervised)


def encode_text(tokenizer: Any, text: str) -> Example:
    """Encode plain text, all of it supervised, with one BOS at most and an EOS."""
    start = [tokenizer.bos_token_id] if tokenizer.bos_token_id is not None else []
    text = text.removeprefix(tokenizer.bos_token or "").removesuffix(tokenizer.eos_token)
    tokens = _tokenise(tokenizer, text, add_special_tokens=False)["input_ids"]
    tokens = [*start, *tokens, tokenizer.eos_token_id]
    return Example(tokens, [True] * len(tokens))


def from_columns(fields: dict[str, Any], vocabulary: int) -> Example:
    """Read a row that is tokenised already, and perhaps padded on either side."""
    tokens = fields["input_ids"]
    labels = fields.get("labels") or tokens
    try:
        mask = fields.get("attention_mask") or [1] * len(tokens)
        columns = zip(tokens, labels, mask, strict=True)
        kept = [(token, label) for token, label, is_real in columns if is_real]
        in_vocabulary = all(0 <= token < vocabulary for token, _ in kept)
    except (TypeError, ValueError):
        raise BadRow("input_ids, labels and attention_mask are not lists of one length") from None
    if not in_vocabulary:
        raise BadRow(f"it has ids beyond the model's {vocabulary}; another tokenizer made it")
    if any(label not in (token, IGNORED) for token, label in kept):
        raise BadRow(f"its labels are neither the input_ids, unshifted, nor {IGNORED}")
    return Example([token for token, _ in kept], [label != IGNORED for _, label in kept])


def chat_messages(value: Any) -> list[Message]:
    """Check a row's `messages`, and keep each one's role and content."""
    if not isinstance(value, list) or not all(
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str)
        for message in value
    ):
        raise BadRow("`messages` is not a list of objects with a role and text as content")
    return [{"role": message["role"].lower(), "content": message["content"]} for message in value]


def render(tokenizer: Any, messages: Sequence[Message], prompt: bool = False) -> str:
    """Apply the chat template. With `prompt`, the text ends by opening an assistant turn."""
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise UserError(f"{tokenizer.name_or_path} has no chat template. Use an instruct model.")
    if not messages:
        raise BadRow("it has no messages")
    try:
        return str(
            tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=prompt
            )
        )
    except TemplateError as error:
        raise BadRow(f"the chat template refuses it: {error}") from None


def _assistant_span(
    tokenizer: Any, messages: Sequence[Message], number: int, text: str
) -> tuple[int, int]:
    """The span of characters that an assistant turn takes in the rendered `text`.

    It is found by rendering a mark in the turn's place, since few templates say where turns are.
    """
    turn = messages[number]
    marked = render(tokenizer, [*messages[:number], turn | {"content": _MARK}])
    before, _, ending = marked.partition(_MARK)
    through_turn = render(tokenizer, messages[: number + 1])
    if not (text.startswith(through_turn.rstrip()) and through_turn.startswith(before)):
        raise BadRow("the chat template rewrites earlier turns, so they cannot be masked")
    trailing_whitespace = len(ending) - len(ending.rstrip())
    return len(before), len(through_turn) - trailing_whitespace


def _tokenise(tokenizer: Any, text: str, **options: bool) -> Any:
    try:
        text.encode()
    except UnicodeError:
        raise BadRow("it holds half of a surrogate pair") from None
    return tokenizer(text, verbose=False, **options)
