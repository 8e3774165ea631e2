"""The kind of any workload that runs one process on each node, with no process group."""

from collections.abc import Iterator
from dataclasses import dataclass

from llmb_run.contract.kinds.base import WorkloadKind
from llmb_run.contract.params.base import ParamGroup, Problem, param
from llmb_run.contract.records.spec import JobSpec


@dataclass(frozen=True)
class CheckParams(ParamGroup):
    """The parameters that every check has, besides its `extra_params`."""

    hang_timeout_s: int = param(
        900, "seconds after which the check times out on a node", minimum=1, changes_work=False
    )

    def problems(self, spec: JobSpec) -> Iterator[Problem]:
        if spec.profile:
            yield Problem("A check has no steps to profile. Remove -p.")

    def modules(self, spec: JobSpec) -> list[str]:
        return []


class CheckKind(WorkloadKind):
    params = CheckParams
    process_group = False
