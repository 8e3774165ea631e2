"""`gradient_checkpointing`, which is another way to write `recompute_layers=all`.

Only this module reads it. The planner, the estimates and the trainer read `recompute_layers`.
"""

from collections.abc import Mapping
from typing import Any

from llmb_run.contract.errors import UserError
from llmb_run.contract.text import parse_boolean

ALL = "all"
_SWITCH = "gradient_checkpointing"
_COUNT = "recompute_layers"


def with_recompute_layers(params: Mapping[str, Any], layers: int | None = None) -> dict[str, Any]:
    """Return the parameters with `gradient_checkpointing` translated into `recompute_layers`.

    If the model's number of `layers` is given, raise UserError when the two contradict each other.
    """
    if _SWITCH not in params:
        return dict(params)
    if not _is_on(params):
        return {_COUNT: 0, **params}
    count = params.get(_COUNT)
    if layers and isinstance(count, int) and count not in (0, layers):
        raise UserError(f"{_SWITCH} and {_COUNT} disagree. Set only one.")
    return {**params, _COUNT: ALL}


def recorded_recomputation(count: int | str, layers: int | None) -> dict[str, Any]:
    """Return both parameters as a job records them. `all` becomes `layers`, if that is known."""
    return {_SWITCH: count == ALL, _COUNT: layers if count == ALL and layers else count}


def without_implied_count(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters without `recompute_layers` if every block is recomputed.

    Compare runs by these: a run records the count only if the planner knew the model's size.
    """
    is_implied = _is_on(params)
    return {name: value for name, value in params.items() if not (is_implied and name == _COUNT)}


def _is_on(params: Mapping[str, Any]) -> bool:
    return bool(parse_boolean(str(params.get(_SWITCH)), digits=True))
