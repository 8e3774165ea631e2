"""Locates the replies in a rendered chat, since few templates mark them.

A template may render a turn differently once others follow: Qwen3's drops earlier reasoning, and
Phi-3's ends only the last turn with an EOS. So rendering the first turns alone does not locate them
in the full chat. Instead we render the full chat with placeholders ("marks") for its texts, which
shows how the template opens and closes each reply, and what it drops.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from llmb_run.contract.dataset.conversation import ASSISTANT, REASONING_KEYS
from llmb_run.contract.dataset.values import as_json, listed
from llmb_run.train.finetune.adapting import Chat, ChatTemplate, Messages
from llmb_run.train.rows import BadRow

Span = tuple[int, int]

# Letters and digits only, which no template escapes or trims.
_MARK = re.compile(r"llmbmark(\d+)[a-z]+\d*x")
# A tag such as <|end|> or [/INST], a word, or one other character.
_TAG = r"<[^<>\s]*>|\[[^\[\]\s]*\]"
_PIECE = re.compile(rf"{_TAG}|\w+|.", re.S)
_REPLY_NOT_FOUND = "a reply cannot be located in the chat template's output"
_REASONING_DROPPED = (
    "the chat template drops the reasoning of some replies, so it is not trained on. Ending a row "
    "at such a reply may preserve it"
)


@dataclass(frozen=True)
class _Frame:
    """What the template writes around the texts of one reply."""

    # The text from the previous turn to where the model starts generating.
    header: str
    # The text from there to the reply's first text, such as `<think>`.
    opening: str
    # The text after the reply's last text, including its end-of-turn token.
    closing: str


def reply_spans(template: ChatTemplate, chat: Chat, text: str) -> tuple[list[Span], list[str]]:
    """Return each supervised reply's span in `text`, and warnings about what was dropped."""
    marked = [_marked(message, number) for number, message in enumerate(chat.messages)]
    frames, dropped = _frames(template, as_json([marked, chat.options, chat.learnt]))
    warnings = list(dropped)
    spans = []
    for number, frame in zip(chat.learnt, frames, strict=True):
        messages = [*chat.messages[:number], marked[number], *chat.messages[number + 1 :]]
        start, end = _span(text, template.render(messages, chat.options), frame)
        thought, closing, _ = str(chat.messages[number].get("content")).partition("</think>")
        if closing and thought.rpartition("<think>")[2].strip() not in text[start:end]:
            warnings.append(_REASONING_DROPPED)
        spans.append((start, end))
    return spans, warnings


def _span(text: str, with_marks: str, frame: _Frame) -> Span:
    """Return the span where `text` differs from `with_marks`, widened to the reply's frame."""
    marks = list(_MARK.finditer(with_marks))
    if not marks:
        raise BadRow(_REPLY_NOT_FOUND)
    before = with_marks[: marks[0].start()]
    after = with_marks[marks[-1].end() :]
    head = before.removesuffix(frame.opening)
    earlier, header, _ = before.rpartition(frame.header) if frame.header else (head, "", "")
    if header and not head.endswith(header):
        head = earlier + header  # the opening depends on what the other turns say
    if header and not text.startswith(head) and text.startswith(earlier):
        # The header ends in an empty pair of <think> tags, which this reply fills.
        head = earlier + _common_pieces(header, text[len(earlier) : len(head)])
    tail = after.removeprefix(frame.closing)
    if not (text.startswith(head) and after.startswith(frame.closing) and text.endswith(tail)):
        raise BadRow(_REPLY_NOT_FOUND)
    return len(head), len(text) - len(tail)


def _marked(message: Mapping[str, Any], number: int) -> dict[str, Any]:
    """Replace each of the message's texts with a mark. Its structure and frame are unchanged."""
    marked = dict(message)
    calls = message.get("tool_calls")
    if message.get("content") or not calls:
        marked["content"] = _mark(number, "content")
    for key in REASONING_KEYS:
        if message.get(key):
            marked[key] = _mark(number, "reasoning")
    if calls:
        marked["tool_calls"] = [
            _marked_call(call, _mark(number, f"call{index}")) for index, call in enumerate(calls)
        ]
    return marked


def _marked_call(call: Mapping[str, Any], mark: str) -> dict[str, Any]:
    if "function" in call:
        return {**call, "function": _marked_call(call["function"], mark)}
    arguments = {"key": mark}
    is_text = isinstance(call.get("arguments"), str)
    return {**call, "arguments": json.dumps(arguments) if is_text else arguments}


def _mark(number: int, part: str) -> str:
    return f"llmbmark{number}{part}x"


@lru_cache(maxsize=256)
def _frames(template: ChatTemplate, form: str) -> tuple[list[_Frame], list[str]]:
    """Return each supervised reply's frame, and warnings. Most rows share the same `form`."""
    marked, options, learnt = json.loads(form)
    text = template.render(marked, options)
    warnings = list(_dropped(marked, text))
    return [_frame(template, marked, options, number, text) for number in learnt], warnings


def _dropped(marked: Messages, text: str) -> Iterator[str]:
    """Yield a warning for each mark missing from the text. Raise BadRow for a missing reply."""
    for message in marked:
        for mark in _MARK.finditer(as_json(message)):
            if mark[0] in text:
                continue
            if "call" in mark[0]:
                raise BadRow("the chat template drops one of its `tool_calls`")
            if "reasoning" in mark[0]:
                yield _REASONING_DROPPED
            elif message["role"] != ASSISTANT:
                yield f"the chat template drops a {listed([message['role']])} turn"
            elif message.get("tool_calls"):
                yield "the chat template drops the `content` of a reply that has `tool_calls`"
            else:
                raise BadRow("the chat template drops one of its replies")


def _frame(
    template: ChatTemplate, marked: Messages, options: dict[str, Any], number: int, text: str
) -> _Frame:
    earlier = marked[:number]
    lead, trail = _around(text, number)
    prompt = ""
    if earlier:
        prompt = _after_last_mark(template.render(earlier, options, prompt=True))
        if prompt == _after_last_mark(template.render(earlier, options)):
            prompt = ""  # the template has no generation prompt
    if prompt and lead.startswith(prompt):
        # Whatever the model must generate after the prompt is supervised, unless it is blank.
        header = prompt if lead.removeprefix(prompt).strip() else lead
    else:
        plain = {"role": ASSISTANT, "content": _mark(number, "content")}
        plain_lead, _ = _around(template.render([*earlier, plain], options), number)
        header = lead if marked[number] == plain else _common_pieces(lead, plain_lead)
    _, ending = _around(template.render(marked[: number + 1], options), number)
    closing = _closing(ending.rstrip(), trail, template.tokenizer.eos_token)
    return _Frame(header, lead.removeprefix(header), closing)


def _closing(ending: str, trail: str, eos: str | None) -> str:
    """Return the text that closes a reply followed by `trail`, given its last-turn `ending`."""
    if trail.startswith(ending):
        return ending
    common = _common_pieces(ending, trail).rstrip()
    if eos and eos in common:
        return "".join(common.partition(eos)[:2])
    # The last turn may have an end-of-turn token of its own.
    tag = re.match(rf"\s*({_TAG})", trail)
    return common or (tag[0] if tag else "")


def _around(text: str, number: int) -> tuple[str, str]:
    """Return the text just before and just after a turn's marks, up to the neighbouring marks."""
    marks = [mark for mark in _MARK.finditer(text) if int(mark[1]) == number]
    if not marks:
        raise BadRow(_REPLY_NOT_FOUND)
    following = text[marks[-1].end() :]
    return _after_last_mark(text[: marks[0].start()]), _MARK.split(following)[0]


def _after_last_mark(text: str) -> str:
    return str(_MARK.split(text)[-1])


def _common_pieces(first: str, second: str) -> str:
    """Return the common prefix of two texts, without splitting a tag or a word."""
    pairs = zip(_PIECE.findall(first), _PIECE.findall(second), strict=False)
    return "".join(piece for piece, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))
