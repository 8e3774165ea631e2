"""Converting the values of a size's `architecture`, whose keys have no declared types."""

import re
from typing import Any

from llmb_run.contract.booleans import parse_boolean
from llmb_run.contract.errors import UserError
from llmb_run.contract.sections import Items, Section

_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
# The values that llmb-run computes with. They are converted even if they are quoted.
_NEVER_TEXT = (
    "factor",
    "head_dim",
    "hidden_size",
    "high_freq_factor",
    "initializer_range",
    "intermediate_size",
    "layer_norm_epsilon",
    "low_freq_factor",
    "max_position_embeddings",
    "moe_intermediate_size",
    "num_attention_heads",
    "num_experts",
    "num_experts_per_tok",
    "num_hidden_layers",
    "num_key_value_heads",
    "num_local_experts",
    "original_max_position_embeddings",
    "pad_vocab_to",
    "rms_norm_eps",
    "rope_theta",
    "tie_word_embeddings",
    "vocab_size",
)


def with_types(value: Any) -> Any:
    """Convert text that spells a decimal number or a boolean. Quoted text stays text."""
    if isinstance(value, dict):
        quoted = value.quoted if isinstance(value, Section) else set()
        return {key: _entry(key, item, key in quoted) for key, item in value.items()}
    if isinstance(value, list):
        positions = value.quoted if isinstance(value, Items) else set()
        return [item if at in positions else with_types(item) for at, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    if _INTEGER.fullmatch(value):
        return int(value)
    if _FLOAT.fullmatch(value):
        return float(value)
    flag = parse_boolean(value)
    return value if flag is None else flag


def _entry(key: str, value: Any, is_quoted: bool) -> Any:
    if key not in _NEVER_TEXT:
        return value if is_quoted else with_types(value)
    typed = with_types(value)
    if isinstance(typed, str):
        expected = "true or false" if key == "tie_word_embeddings" else "a number"
        raise UserError(f"architecture.{key} must be {expected}, not '{value}'.")
    return typed
