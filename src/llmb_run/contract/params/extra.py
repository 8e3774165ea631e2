"""The values that a workload's metadata declares itself: `extra_params` and `architecture`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.params.base import AUTO, Param
from llmb_run.contract.sections import Items, Section
from llmb_run.contract.text import as_list, parse_boolean

_TYPES: dict[str, type] = {"int": int, "float": float, "bool": bool, "str": str}
_REQUIRED = ("type", "default", "help")
# The optional keys that take a single value, with the type of each.
_RULE_TYPES: dict[str, type] = {
    "minimum": float,
    "maximum": float,
    "path": bool,
    "folders": bool,
    "changes_work": bool,
    "auto": bool,
}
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


def extra_param(name: str, declaration: Any) -> Param:
    """Build a parameter from its declaration. Its default is left as written, to be parsed."""
    where = f"extra_params.{name}"
    is_complete = isinstance(declaration, Mapping) and all(key in declaration for key in _REQUIRED)
    if not is_complete or str(declaration["type"]) not in _TYPES:
        raise UserError(f"{where} needs a type ({', '.join(_TYPES)}), a default and a help text.")
    known = (*_REQUIRED, "choices", *_RULE_TYPES)
    for key in declaration:
        if key not in known:
            hint = suggest(key, known) or f" Valid keys: {', '.join(known)}."
            raise UserError(f"{where} has an unknown key '{key}'.{hint}")
    rules = {
        key: Param(f"{where}.{key}", rule_type, None, "").parse(declaration[key])
        for key, rule_type in _RULE_TYPES.items()
        if declaration.get(key) is not None
    }
    if rules.pop("auto", False):
        rules["keywords"] = (AUTO,)
    value_type = _TYPES[declaration["type"]]
    declared = Param(name, value_type, declaration["default"], declaration["help"] or "", **rules)
    choices = as_list(declaration.get("choices") or [])
    if not isinstance(choices, list) or not isinstance(declared.help, str):
        raise UserError(f"{where} needs a list for `choices` and text for `help`.")
    one_choice = Param(f"{where}.choices", value_type, None, "")
    return replace(declared, choices=tuple(str(one_choice.parse(choice)) for choice in choices))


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
