"""The parameters that a workload declares under `extra_params` in its metadata."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.params.base import AUTO, Param
from llmb_run.contract.text import as_list

_TYPES: dict[str, type] = {"int": int, "float": float, "bool": bool, "str": str}
_REQUIRED = ("type", "default", "help")
# The optional keys that take a single value, with the type of each.
_RULE_TYPES: dict[str, type] = {
    "minimum": float,
    "maximum": float,
    "path": bool,
    "changes_work": bool,
    "auto": bool,
}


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
