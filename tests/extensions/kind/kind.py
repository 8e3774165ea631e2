"""The parameters, checks, memory estimate and main metric of serving."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llmb_run.contract.estimate.step_memory import Memory
from llmb_run.contract.kinds.base import WorkloadKind
from llmb_run.contract.kinds.check import CheckParams
from llmb_run.contract.params.base import Problem, param
from llmb_run.contract.records.spec import JobSpec

_WEIGHTS_GB = 16
_CACHE_GB_PER_REQUEST = 0.5
_TRIAL_REQUESTS = 64


@dataclass(frozen=True)
class ServingParams(CheckParams):
    requests: int = param(1000, "number of requests to send", minimum=1)
    concurrency: int = param(2, "requests in flight at a time", minimum=1)

    def problems(self, spec: JobSpec) -> Iterator[Problem]:
        yield from super().problems(spec)
        if self.concurrency > self.requests:
            yield Problem("concurrency is above the number of requests. Lower it.")


class ServingKind(WorkloadKind):
    params = ServingParams
    process_group = False
    main_metric = "latency"
    can_tune = True

    def memory(self, spec: JobSpec) -> Memory:
        cache_gb = _CACHE_GB_PER_REQUEST * spec.params["concurrency"]
        return Memory(_WEIGHTS_GB, optimizer=0, gradients=0, activations=cache_gb, workspace=0)

    def trial_overrides(self, spec: JobSpec, steps: int | None) -> dict[str, Any]:
        return super().trial_overrides(spec, steps) | {"requests": _TRIAL_REQUESTS}
