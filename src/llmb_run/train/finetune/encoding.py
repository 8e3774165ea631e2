"""Encodes text as examples. Supervised tokens are chosen by position, never by token id."""

from collections.abc import Sequence
from typing import Any

from llmb_run.contract.dataset.conversation import ASSISTANT, Conversation, PlainText
from llmb_run.contract.dataset.values import listed
from llmb_run.train.finetune.adapting import Chat, ChatTemplate, adapt, template_of
from llmb_run.train.finetune.examples import Example
from llmb_run.train.finetune.masking import Span, reply_spans
from llmb_run.train.rows import BadRow

Message = dict[str, str]
IGNORED = -100
# In a tokenised row, these masks are 0 for the tokens that are not supervised.
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
# Unsupported columns of a tokenised row. They pack several examples, weight it, or add an image.
_UNUSED_COLUMNS = ("position_ids", "seq_lengths", "weight", "loss_weights", "pixel_values")


def encode_conversation(tokenizer: Any, content: Conversation | PlainText) -> Example:
    """Encode a row that `read_conversation` has parsed."""
    if isinstance(content, PlainText):
        return _encode_plain(tokenizer, content)
    template = template_of(tokenizer)
    return _encode(template, adapt(content, template))


def encode_chat(tokenizer: Any, messages: Sequence[Message]) -> Example:
    """Encode a chat. Each assistant turn is supervised, through its end-of-turn token."""
    replies = [number for number, message in enumerate(messages) if message["role"] == ASSISTANT]
    return _encode(template_of(tokenizer), Chat(list(messages), {}, replies))


def encode_text(tokenizer: Any, text: str) -> Example:
    """Encode plain text, all of it supervised, with one BOS at most and an EOS."""
    start = [tokenizer.bos_token_id] if tokenizer.bos_token_id is not None else []
    text = text.removeprefix(tokenizer.bos_token or "").removesuffix(tokenizer.eos_token)
    tokens = _tokenise(tokenizer, text, add_special_tokens=False)["input_ids"]
    tokens = [*start, *tokens, tokenizer.eos_token_id]
    return Example(tokens, [True] * len(tokens))


def from_columns(fields: dict[str, Any], vocabulary: int) -> Example:
    """Read a row that is already tokenised, and may be padded on either side."""
    tokens = fields["input_ids"]
    labels = fields.get("labels") or tokens
    try:
        for mask in filter(None, map(fields.get, _LOSS_MASKS)):
            labels = [label if kept else IGNORED for label, kept in zip(labels, mask, strict=True)]
        mask = fields.get("attention_mask") or [1] * len(tokens)
        columns = zip(tokens, labels, mask, strict=True)
        kept = [(token, label) for token, label, is_real in columns if is_real]
        in_vocabulary = all(0 <= token < vocabulary for token, _ in kept)
    except (TypeError, ValueError):
        raise BadRow("input_ids, labels and their masks must be lists of equal length") from None
    if not in_vocabulary:
        raise BadRow(f"it has ids outside the model's {vocabulary} tokens; check the tokenizer")
    if any(label not in (token, IGNORED) for token, label in kept):
        raise BadRow(f"each label must equal its input id (unshifted) or {IGNORED}")
    unused = [name for name in _UNUSED_COLUMNS if fields.get(name) is not None]
    return Example(
        [token for token, _ in kept],
        [label != IGNORED for _, label in kept],
        (f"{listed(unused)} of a tokenised row is not used",) if unused else (),
    )


def render(tokenizer: Any, messages: Sequence[Message], prompt: bool = False) -> str:
    """Apply the chat template. With `prompt`, the text ends by opening an assistant turn."""
    return template_of(tokenizer).render(messages, prompt=prompt)


def render_prompt(tokenizer: Any, conversation: Conversation) -> str:
    """Return the prompt for the conversation's next reply."""
    template = template_of(tokenizer)
    chat = adapt(conversation, template)
    return template.render(chat.messages, chat.options, prompt=True)


def _encode(template: ChatTemplate, chat: Chat) -> Example:
    text = template.render(chat.messages, chat.options)
    spans, dropped = reply_spans(template, chat, text)
    # The template has already added any BOS.
    tokens, supervised = _masked(template.tokenizer, text, spans, add_special_tokens=False)
    return Example(tokens, supervised, tuple(dict.fromkeys([*chat.warnings, *dropped])))


def _encode_plain(tokenizer: Any, content: PlainText) -> Example:
    """Join a prompt and its completion as TRL does: with the tokenizer's own BOS, and an EOS."""
    text = content.prompt + content.completion
    if not text.rstrip().endswith(tokenizer.eos_token):
        text += tokenizer.eos_token
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    completion = (len(content.prompt), len(text))
    tokens, supervised = _masked(tokenizer, text, [completion], add_special_tokens=not has_bos)
    return Example(tokens, supervised, content.warnings)


def _masked(
    tokenizer: Any, text: str, spans: Sequence[Span], add_special_tokens: bool
) -> tuple[list[int], list[bool]]:
    """Return the text's tokens, and whether each one overlaps any of the spans."""
    encoded = _tokenise(
        tokenizer, text, add_special_tokens=add_special_tokens, return_offsets_mapping=True
    )
    supervised = [
        any(start < last and first < end for first, last in spans)
        for start, end in encoded["offset_mapping"]
    ]
    return encoded["input_ids"], supervised


def _tokenise(tokenizer: Any, text: str, **options: bool) -> Any:
    try:
        text.encode()
    except UnicodeError:
        raise BadRow("it contains an unpaired Unicode surrogate") from None
    return tokenizer(text, verbose=False, **options)
