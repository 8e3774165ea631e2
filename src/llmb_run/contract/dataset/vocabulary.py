"""Finding tokens that a model's tokenizer has but its embedding does not."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RESIZE = "Call resize_token_embeddings(len(tokenizer)) on the model, and save it again"


def beyond_vocabulary(token: str, token_id: int, size: int) -> str:
    """Return the reason why a row that contains this token cannot be used."""
    return (
        f"the tokenizer gives {token!r} the id {token_id}, beyond the model's vocabulary of "
        f"{size}. {RESIZE}"
    )


@dataclass(frozen=True)
class Excess:
    """The tokens of a tokenizer that are beyond its model's vocabulary."""

    size: int
    # The ids of added tokens. They occur only in text that contains them literally.
    added: dict[str, int]
    # The number of ordinary tokens, which can occur in any text.
    ordinary: int
    eos_token: str | None


def excess_tokens(folder: Path) -> Excess | None:
    """Compare a model folder's tokenizer and config. None if they agree or cannot be read."""
    try:
        config = _read(folder / "config.json")
        size = (config.get("text_config") or config)["vocab_size"]
        settings = _read(folder / "tokenizer_config.json")
        ordinary, added = _tokens(folder, settings)
        added_beyond = {token: number for token, number in added.items() if number >= size}
        count = sum(number >= size and token not in added for token, number in ordinary.items())
        eos = settings.get("eos_token")
        eos_token = eos["content"] if isinstance(eos, dict) else eos
    except (OSError, ValueError, RecursionError, KeyError, TypeError, AttributeError):
        return None  # the job will report what is wrong with the model
    return Excess(size, added_beyond, count, eos_token) if added_beyond or count else None


def _tokens(folder: Path, settings: dict[str, Any]) -> tuple[dict[str, int], dict[str, int]]:
    """Return the ids of the ordinary tokens and of the added ones."""
    tokenizer = _read(folder / "tokenizer.json")
    ordinary = tokenizer["model"]["vocab"] if tokenizer else _read(folder / "vocab.json")
    if isinstance(ordinary, list):  # a unigram model's tokens, with their scores
        ordinary = {token: number for number, (token, _) in enumerate(ordinary)}
    added = _read(folder / "added_tokens.json")
    for number, token in (settings.get("added_tokens_decoder") or {}).items():
        added[token["content"]] = int(number)
    for token in tokenizer.get("added_tokens") or []:
        added[token["content"]] = token["id"]
    return ordinary, added


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}
