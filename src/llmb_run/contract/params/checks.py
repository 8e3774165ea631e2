"""The parameters of a check, whose nodes each work alone."""

from collections.abc import Iterator
from dataclasses import dataclass

from llmb_run.contract.params.base import ParamGroup, Problem, param
from llmb_run.contract.records.spec import JobSpec


@dataclass(frozen=True)
class CheckParams(ParamGroup):
    """What every check has, besides its `extra_params`."""

    hang_timeout_s: int = param(
        900, "a node that takes longer is given up on", minimum=1, changes_work=False
    )

    def problems(self, spec: JobSpec) -> Iterator[Problem]:
        if spec.profile:
            yield Problem("A check has no steps to profile. Drop -p.")

    def modules(self, spec: JobSpec) -> list[str]:
        return []
