"""The one list of workload kinds. A kind's module is imported only when it is needed."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llmb_run.contract.kinds.base import WorkloadKind
    from llmb_run.contract.params.base import Param

# By `general.workload_type`: the module in this package, and the class in it.
KINDS = {
    "pretrain": "pretrain.PretrainKind",
    "finetune": "finetune.FinetuneKind",
}
# By the workload's key, for a kind that belongs to one workload. Its parameters are not core ones.
_OF_ONE_WORKLOAD = {"inference_serving": "serving.ServingKind"}
# For any other workload, by `run.process_group`.
_GENERIC = {True: "ranks.RanksKind", False: "check.CheckKind"}


def kind_class(
    workload_type: str, process_group: bool | None, key: str = ""
) -> "type[WorkloadKind]":
    """Return the kind of a workload. `process_group` is None if its metadata does not say."""
    kind = _load(_OF_ONE_WORKLOAD.get(key) or KINDS.get(workload_type, _GENERIC[True]))
    return kind if process_group in (None, kind.process_group) else _load(_GENERIC[process_group])


@cache
def core_params() -> "dict[str, Param]":
    """Return the parameters of all registered kinds. If two share a name, the first is kept."""
    params: dict[str, Param] = {}
    for name in KINDS.values():
        params = _load(name).params.declared() | params
    return params


def core_default(name: str) -> Any:
    """Return a core parameter's default, or None. Runs that predate a parameter had its default."""
    param = core_params().get(name)
    return param.default if param else None


def _load(name: str) -> "type[WorkloadKind]":
    module, _, class_name = name.rpartition(".")
    kind: type[WorkloadKind] = getattr(import_module(f"{__package__}.{module}"), class_name)
    return kind
