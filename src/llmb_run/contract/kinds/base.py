"""What a kind of workload defines: parameters, checks, memory estimate and main metric."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from llmb_run.contract.dataset.folders import FileChoice
from llmb_run.contract.errors import UserError
from llmb_run.contract.estimate.layout_search import Option
from llmb_run.contract.estimate.step_memory import Memory
from llmb_run.contract.files import Json
from llmb_run.contract.hardware import Hardware
from llmb_run.contract.kinds.main_metric import TOKENS_PER_S
from llmb_run.contract.model.config_file import Hub
from llmb_run.contract.params.base import ParamGroup, Problem
from llmb_run.contract.records.spec import JobSpec


@dataclass(frozen=True)
class JobDraft:
    """Everything from which a kind works out a job's parameters."""

    # The job with its size's default parameters and architecture.
    default: JobSpec
    # The user's parameters, already parsed. They override everything else.
    given: Mapping[str, Any]
    hardware: Hardware
    hub: Hub
    # The size's `gpu_layouts` that set nothing which the user has set, the fastest first.
    gpu_layouts: Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Resolved:
    """A job's spec. With layout=auto, `layouts` has the chosen layout and then the runners-up."""

    spec: JobSpec
    layouts: Sequence[Option] = ()


@dataclass(frozen=True)
class InputReport:
    """What a check of a job's local model and data found."""

    # The reasons why the job would fail.
    refusals: Sequence[str] = ()
    warnings: Sequence[str] = ()
    # The files that the job will read, if its data set is a folder.
    files: FileChoice | None = None


class WorkloadKind:
    """The behaviour that all workloads of one `workload_type` share. Only `params` is required."""

    params: ClassVar[type[ParamGroup]]
    # False if each node runs one process on its own, instead of ranks in a process group.
    process_group: ClassVar[bool] = True
    # What `jobs` shows and `tune` ranks by: tokens/s, or the name of a measurement.
    main_metric: ClassVar[str] = TOKENS_PER_S
    can_tune: ClassVar[bool] = False
    # Whether it has `layout=auto`, whose runners-up `tune` can try.
    searches_layouts: ClassVar[bool] = False

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.metadata = metadata

    def resolve(self, draft: JobDraft) -> Resolved:
        """Return the job with every parameter set, and fitted to its device if the kind can."""
        return Resolved(self.with_given(draft.default, draft.given))

    def with_given(self, spec: JobSpec, given: Mapping[str, Any]) -> JobSpec:
        """Return the spec with the user's parameters, and the defaults that depend on them."""
        spec = replace(spec, params={**spec.params, **given})
        return replace(spec, params={**spec.params, **self.params.derived(spec, given), **given})

    def takes_config(self, params: Container[str], architecture: Json | None) -> bool:
        """Return whether a size gets its architecture from the `model` parameter."""
        return False

    def problems(self, spec: JobSpec) -> list[Problem]:
        """Return what would make the job fail or give misleading results."""
        return list(self.params.of(spec.params).problems(spec))

    def warnings(self, spec: JobSpec, default: JobSpec, given: Mapping[str, Any]) -> list[str]:
        """Return warnings about a job that will run. `default` is as in `JobDraft`."""
        return list(self.params.of(spec.params).warnings(spec))

    def check_inputs(self, spec: JobSpec, is_bundled: bool) -> InputReport:
        """Check the job's local model and data before it is submitted."""
        return InputReport()

    def memory(self, spec: JobSpec) -> Memory | None:
        """Return an estimate of the fullest device's peak memory, or None if there is none."""
        return None

    def fits(self, spec: JobSpec) -> bool:
        """Return whether the job fits in a device's memory. True if that is not known."""
        memory = self.memory(spec)
        limit_gb = spec.hardware.memory_gb
        return not (memory and limit_gb) or memory.total <= limit_gb

    def fewest_devices(self, spec: JobSpec) -> int:
        """Return a scale below which the job cannot fit in any layout."""
        return 1

    def memory_advice(self, spec: JobSpec, limit_gb: float, scale: int | None) -> str:
        """Return how to make the job fit in `limit_gb`. `scale` is the smallest that does."""
        return f"Try --scale {scale}." if scale else "Try a smaller size."

    def trial_overrides(self, spec: JobSpec, steps: int | None) -> dict[str, Any]:
        """Return the parameters that turn the job into a short trial. `steps` is tune's --steps."""
        if steps:
            raise UserError(f"{spec.workload} has no training steps. Remove --steps.")
        return {}
