"""Resolving a job's parameters from a native workload's metadata.yaml.

The launcher and a train.py started by hand both do it here, so they cannot disagree.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.estimate.fitting import (
    first_that_fits,
    fits,
    recomputation_problems,
    with_largest_micro_batch,
    with_params,
    with_recomputation_counted,
)
from llmb_run.contract.estimate.layout_search import Option, can_choose_layout, ranked_layouts
from llmb_run.contract.estimate.memory import shape_of
from llmb_run.contract.hardware import ANY_GPU, Hardware, hardware_of
from llmb_run.contract.kinds.model_source import (
    why_no_estimate,
    with_configured_model,
    with_finetuned_model,
)
from llmb_run.contract.model.config_file import Hub
from llmb_run.contract.params.architecture import with_types
from llmb_run.contract.params.base import (
    AUTO,
    RANDOM,
    SYNTHETIC,
    Param,
    ParamGroup,
    Problem,
    is_unseen,
)
from llmb_run.contract.params.checks import CheckParams
from llmb_run.contract.params.extra import extra_param
from llmb_run.contract.params.finetune import FinetuneParams
from llmb_run.contract.params.pretrain import MANUAL, PretrainParams
from llmb_run.contract.params.ranks import RankParams
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.spec import JobSpec

GROUPS: dict[str, type[RankParams]] = {"finetune": FinetuneParams, "pretrain": PretrainParams}

_PROCESS_GROUP = Param("run.process_group", bool, True, "whether the ranks work together")
_CORE_DEFAULTS = {
    name: param.default for group in GROUPS.values() for name, param in group.declared().items()
}


def core_default(name: str) -> Any:
    """The default of a core parameter, else None. A run from before it existed behaved so."""
    return _CORE_DEFAULTS.get(name)


def _group_of(metadata: Mapping[str, Any]) -> type[ParamGroup]:
    written = (metadata.get("run") or {}).get("process_group")
    if written is not None and not _PROCESS_GROUP.parse(written):
        return CheckParams
    return GROUPS.get(metadata["general"]["workload_type"], RankParams)


def _no_hub(model: str, may_download: bool) -> None:
    return None


@dataclass(frozen=True)
class Resolved:
    """A job's spec, and with layout=auto the layout that was chosen, then the runners-up."""

    spec: JobSpec
    layouts: Sequence[Option] = ()


class ParamSchema:
    """A workload's parameters and sizes, from which the spec of each of its jobs follows.

    Paths are checked, except under `unseen_root`, a folder that only the job can see.
    """

    def __init__(self, metadata: Mapping[str, Any], unseen_root: str | None = None) -> None:
        general = metadata["general"]
        self.key = f"{general['workload_type']}_{general['workload']}"
        self.group = _group_of(metadata)
        self.sizes: Mapping[str, Any] = metadata.get("sizes") or {}
        self.environment_params: Mapping[str, str] = metadata.get("environment_params") or {}
        self.reads_conversations = bool(metadata.get("reads_conversations"))
        self._metadata = metadata
        self._unseen_root = unseen_root
        self._defaults: dict[tuple[str, str, str], dict[str, Any]] = {}
        self._architectures = {
            name: with_types((size or {}).get("architecture")) for name, size in self.sizes.items()
        }
        self.params = self.group.declared()
        for name, declaration in (metadata.get("extra_params") or {}).items():
            extra = extra_param(name, declaration)
            self.params[name] = replace(extra, default=extra.parse(extra.default, unseen_root))

    def parse(self, values: Mapping[str, object]) -> dict[str, Any]:
        """Check names and values, reporting every mistake at once."""
        parsed = {}
        problems: list[str] = []
        for name, value in values.items():
            try:
                parsed[name] = self._param(name).parse(value, self._unseen_root)
            except UserError as error:
                problems += error.problems
        if problems:
            raise UserError(*problems)
        return parsed

    def from_environment(self, environment: Mapping[str, str]) -> dict[str, Any]:
        """The parameters that this workload also takes from variables."""
        found = {}
        for variable, name in self.environment_params.items():
            if variable in environment:
                try:
                    found[name] = self._param(name).parse(environment[variable], self._unseen_root)
                except UserError as error:
                    raise UserError(f"{variable}: {error}") from None
        return found

    def defaults(self, size: str, dtype: str, gpu_type: str) -> dict[str, Any]:
        """The core's defaults, then the workload's and the size's, each by dtype and device."""
        if (size, dtype, gpu_type) not in self._defaults:
            values = {name: declared.default for name, declared in self.params.items()}
            for level in (self._metadata, self.sizes.get(size) or {}):
                by_gpu = level.get("params_by_gpu") or {}
                values |= self.parse(level.get("params") or {})
                if hardware_of(gpu_type).is_gpu:
                    values |= self.parse(by_gpu.get(ANY_GPU) or {})
                values |= self.parse((level.get("params_by_dtype") or {}).get(dtype) or {})
                values |= self.parse(by_gpu.get(gpu_type) or {})
            self._defaults[size, dtype, gpu_type] = values
        return self._defaults[size, dtype, gpu_type]

    def spec(
        self,
        size: str,
        dtype: str,
        scale: int,
        gpu_type: str,
        given: Mapping[str, Any],
        hardware: Hardware | None = None,
    ) -> JobSpec:
        """The spec that `resolve` gives without the hub."""
        return self.resolve(size, dtype, scale, gpu_type, given, hardware).spec

    def resolve(
        self,
        size: str,
        dtype: str,
        scale: int,
        gpu_type: str,
        given: Mapping[str, Any],
        hardware: Hardware | None = None,
        hub: Hub = _no_hub,
    ) -> Resolved:
        """Resolve every parameter. `given` holds the user's, already parsed, and they win."""
        hardware = hardware or hardware_of(gpu_type)
        defaults = self.defaults(size, dtype, gpu_type)
        model = given.get("model", defaults.get("model"))
        stand_in = (self.sizes.get(size) or {}).get("stand_in")
        unresolved = JobSpec(
            workload=self.key,
            model_size=size,
            dtype=dtype,
            scale=scale,
            gpu_type=gpu_type,
            params=defaults,
            architecture=self._architectures.get(size),
            stand_ins=[stand_in] if stand_in and model == defaults.get("model") else [],
            gpu_vendor=hardware.vendor,
            device_memory_gb=hardware.memory_gb,
        )
        if self.group is FinetuneParams:
            unresolved = with_finetuned_model(unresolved, given, hub)
        elif self.takes_config(size):
            unresolved = with_configured_model(unresolved, given, hub)
        plain = self._resolved(unresolved, given)
        if not issubclass(self.group, TrainParams):
            return Resolved(plain)
        if self.group is PretrainParams and plain.params["layout"] == AUTO:
            layouts = ranked_layouts(plain, given, hardware) if can_choose_layout(plain) else []
            if layouts:
                return Resolved(with_recomputation_counted(layouts[0].spec, given), layouts)
        spec = self._fitted(unresolved, given) if self._can_fit(plain) else plain
        if self.group is PretrainParams:
            spec = with_params(spec, layout=MANUAL)
        return Resolved(with_recomputation_counted(spec, given))

    def defaults_fit(
        self, size: str, dtype: str, scale: int, gpu_type: str, hardware: Hardware
    ) -> bool:
        """Whether a job with the default parameters fits its devices' memory."""
        is_searched = self.defaults(size, dtype, gpu_type).get("layout") == AUTO
        # The search is slow, and the size's own layout mostly answers the question.
        tries: list[dict[str, Any]] = [{"layout": MANUAL}, {}] if is_searched else [{}]
        return any(fits(self.spec(size, dtype, scale, gpu_type, each, hardware)) for each in tries)

    def takes_config(self, size: str) -> bool:
        """Whether the size has no architecture, and planning reads one from `model`."""
        has_none = self._architectures.get(size) is None
        return self.group is PretrainParams and "model" in self.params and has_none

    def problems(self, spec: JobSpec) -> list[Problem]:
        """What would make this job fail or mislead."""
        params = self.group.of(spec.params)
        found = [*params.problems(spec), *recomputation_problems(spec)]
        if not is_unseen(str(spec.params.get("dataset")), self._unseen_root):
            found += params.dataset_problems()
        return found

    def warnings(self, spec: JobSpec, given: Mapping[str, Any]) -> list[str]:
        """What the user should know of a job that will run."""
        found = list(self.group.of(spec.params).warnings(spec))
        defaults = self.defaults(spec.model_size, spec.dtype, spec.gpu_type)
        default_batch = defaults.get("global_batch_size")
        batch = spec.params.get("global_batch_size")
        batch_is_given = "global_batch_size" in given or "grad_accum" in given
        if default_batch and batch != default_batch and not batch_is_given:
            found.append(
                f"its ranks cannot share {default_batch} sequences, so a step has {batch}."
            )
        count = given.get("recompute_layers", defaults.get("recompute_layers"))
        is_auto = count == AUTO and "gradient_checkpointing" not in given
        if is_auto and not self._can_fit(spec) and spec.hardware.is_gpu:
            reason = "device_memory_gb is unknown"
            if spec.device_memory_gb:
                reason = "the defaults are not fitted to this model"
            found.append(
                f"{reason}, so every block is recomputed. If there is room, a lower "
                "recompute_layers is faster."
            )
        if self.group is PretrainParams and given.get("layout") == AUTO != spec.params["layout"]:
            reason = "needs FSDP2, and on a GPU device_memory_gb"
            if can_choose_layout(spec):
                reason = "found no layout that fits and keeps what you set"
            found.append(f"layout=auto {reason}, so the size's own layout is used.")
        if self.group is FinetuneParams and spec.hardware.memory_gb and not shape_of(spec):
            found.append(why_no_estimate(spec))
        return found

    def modules(self, spec: JobSpec) -> list[str]:
        """What the job will import: the core's libraries, and those under `modules`.

        One that has patterns there is needed only if a parameter matches its pattern.
        """
        needed = self.group.of(spec.params).modules(spec)
        for module, patterns in (self._metadata.get("modules") or {}).items():
            if not patterns or any(
                re.fullmatch(pattern, str(spec.params[name])) for name, pattern in patterns.items()
            ):
                needed.append(module)
        return needed

    def downloads(self, spec: JobSpec) -> dict[str, str]:
        """The parameters that name something which the job needs from the hub."""
        return {
            name: value for name, value in self.inputs(spec).items() if not value.startswith("/")
        }

    def inputs(self, spec: JobSpec) -> dict[str, str]:
        """The parameters that name a path or a hub id which the job reads."""
        in_the_spec = "model" if self.takes_config(spec.model_size) else None
        return {
            name: value
            for name, value in spec.params.items()
            if self.params[name].path and value not in (RANDOM, SYNTHETIC) and name != in_the_spec
        }

    def _resolved(self, spec: JobSpec, given: Mapping[str, Any]) -> JobSpec:
        spec = replace(spec, params={**spec.params, **given})
        return replace(spec, params={**spec.params, **self.group.derived(spec, given), **given})

    def _can_fit(self, spec: JobSpec) -> bool:
        """Whether the estimate is good enough to act on: only for the size's type of model.

        Nor for another hub model, or the same request would change once that is cached.
        """
        if not (spec.device_memory_gb and spec.architecture and shape_of(spec)):
            return False
        if self.takes_config(spec.model_size):
            return True
        default_model = self.defaults(spec.model_size, spec.dtype, spec.gpu_type).get("model")
        declared = self._architectures.get(spec.model_size) or {}
        is_same_type = declared.get("model_type") == spec.architecture.get("model_type")
        return is_same_type and self.downloads(spec).get("model") in (None, default_model)

    def _fitted(self, unresolved: JobSpec, given: Mapping[str, Any]) -> JobSpec:
        """The first of the size's layouts that is valid and fits, or else the plain defaults."""
        size = self.sizes.get(unresolved.model_size) or {}
        listed = size.get("gpu_layouts") if unresolved.hardware.is_gpu else None
        layouts = [
            self._resolved(with_params(unresolved, **layout), given)
            for layout in map(self.parse, listed or [])
            if not layout.keys() & given.keys()
        ]
        valid = [
            spec for spec in layouts if all(problem.forceable for problem in self.problems(spec))
        ]
        spec = first_that_fits([*valid, self._resolved(unresolved, given)])
        # A pipeline needs its micro-batches.
        may_merge = spec.params["merge_micro_batches"] and spec.params.get("pp", 1) == 1
        if may_merge and not given.keys() & {"batch_size", "grad_accum"}:
            return with_largest_micro_batch(spec)
        return spec

    def _param(self, name: str) -> Param:
        if name not in self.params:
            raise UserError(
                f"{self.key} has no parameter '{name}'.{suggest(name, self.params)} "
                f"`llmb-run list -w {self.key}` shows them all."
            )
        return self.params[name]
