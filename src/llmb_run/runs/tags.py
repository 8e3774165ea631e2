"""Tags: the words with which users mark a batch's runs."""

import re
import uuid
from collections.abc import Iterable
from datetime import datetime, timezone

from llmb_run.contract.errors import UserError
from llmb_run.contract.secrets.masking import scrubbed

_MAX_TAG = 100
_MOMENT = r"\d{8}-\d{6}-[0-9a-f]{4}"
_ACCEPTANCE_TAG = re.compile(f"accept-{_MOMENT}")
_TUNING_TAG = re.compile(f"tune-{_MOMENT}")


def new_acceptance_tag() -> str:
    """The id of an attempt of `accept`, which marks its runs. Ids sort by age."""
    return f"accept-{_this_moment()}"


def new_tuning_tag() -> str:
    """The id of a tuning, which marks its trials. Ids sort by age."""
    return f"tune-{_this_moment()}"


def _this_moment() -> str:
    moment = datetime.now(timezone.utc)
    return f"{moment:%Y%m%d-%H%M%S}-{moment.microsecond // 4096:02x}{uuid.uuid4().hex[:2]}"


def is_acceptance_tag(tag: str | None) -> bool:
    return tag is not None and _ACCEPTANCE_TAG.fullmatch(tag) is not None


def is_tuning_tag(tag: str | None) -> bool:
    return tag is not None and _TUNING_TAG.fullmatch(tag) is not None


def is_workflow_tag(tag: str | None) -> bool:
    """Whether `accept` or `tune` sent the runs, which are then not benchmarks."""
    return is_acceptance_tag(tag) or is_tuning_tag(tag)


def check_tag(tag: str | None, secrets: Iterable[str] = ()) -> None:
    """Refuse a tag that holds a secret, or that a filter could not select."""
    if tag is None:
        return
    is_one_word = tag.isprintable() and " " not in tag and "," not in tag
    if not is_one_word or not 0 < len(tag) <= _MAX_TAG:
        raise UserError(
            f"A tag is one word of up to {_MAX_TAG} characters with no comma, such as nightly."
        )
    if scrubbed(tag, secrets) != tag:
        raise UserError("The tag holds a secret, and every report shows it. Choose another.")
