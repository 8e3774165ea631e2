"""Tags: the words with which users mark a batch's runs."""

from llmb_run.contract.errors import UserError

_LONGEST_TAG = 100


def check_tag(tag: str | None) -> None:
    """Refuse a tag that a filter, which takes several with commas, could not select."""
    if tag is None:
        return
    is_one_word = tag.isprintable() and " " not in tag and "," not in tag
    if not is_one_word or not 0 < len(tag) <= _LONGEST_TAG:
        raise UserError(
            f"A tag is one word of up to {_LONGEST_TAG} characters with no comma, such as nightly."
        )
