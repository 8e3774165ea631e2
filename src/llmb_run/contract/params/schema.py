"""The parameters and sizes in a native workload's metadata.yaml.

The launcher and a train.py started by hand both resolve jobs here, so they cannot disagree.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.fitting import first_that_fits, with_largest_micro_batch, with_params
from llmb_run.contract.hardware import ANY_GPU, CPU, Hardware, hardware_of
from llmb_run.contract.memory import architecture_of, shape_of
from llmb_run.contract.params.base import AUTO, RANDOM, SYNTHETIC, TYPES, Param, Problem
from llmb_run.contract.params.finetune import FinetuneParams
from llmb_run.contract.params.pretrain import PretrainParams
from llmb_run.contract.params.ranks import RankParams
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.spec import JobSpec

GROUPS: dict[str, type[RankParams]] = {"finetune": FinetuneParams, "pretrain": PretrainParams}

_CORE_DEFAULTS = {
    name: param.default for group in GROUPS.values() for name, param in group.declared().items()
}


def core_default(name: str) -> Any:
    """What a run did whose record is older than this parameter. None if the core has no such."""
    return _CORE_DEFAULTS.get(name)


class ParamSchema:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        general = metadata["general"]
        self.key = f"{general['workload_type']}_{general['workload']}"
        self.group = GROUPS.get(general["workload_type"], RankParams)
        self.sizes: Mapping[str, Any] = metadata.get("sizes") or {}
        self.environment_params: Mapping[str, str] = metadata.get("environment_params") or {}
        self._metadata = metadata
        self._defaults: dict[tuple[str, str, str], dict[str, Any]] = {}
        self._architectures = {
            name: _typed((size or {}).get("architecture")) for name, size in self.sizes.items()
        }
        self.params = self.group.declared()
        for name, rules in (metadata.get("extra_params") or {}).items():
            try:
                extra = Param(name, **{**_typed(rules), "type": TYPES[rules["type"]]})
            except (KeyError, TypeError):
                raise UserError(
                    f"extra_params.{name} needs a type ({', '.join(TYPES)}), a default and a help."
                ) from None
            self.params[name] = replace(extra, default=extra.parse(extra.default))

    def parse(self, values: Mapping[str, object]) -> dict[str, Any]:
        """Check names and values, reporting every mistake at once."""
        parsed, problems = {}, list[str]()
        for name, value in values.items():
            try:
                parsed[name] = self._param(name).parse(value)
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
                    found[name] = self._param(name).parse(environment[variable])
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
        plain = self._resolved(unresolved, given)
        if not issubclass(self.group, TrainParams):
            return plain
        spec = self._fitted(unresolved, given) if self._can_fit(plain) else plain
        return self._with_recomputation_counted(spec, given)

    def problems(self, spec: JobSpec) -> list[Problem]:
        problems = list(self.group.of(spec.params).problems(spec))
        count = spec.params.get("recompute_layers")
        if (
            isinstance(count, int)
            and count
            and self.knows_model(spec)
            and (shape := shape_of(spec))
        ):
            if count > shape.layers:
                problems.append(
                    Problem(f"recompute_layers={count} is more than the {shape.layers} blocks.")
                )
            elif count < shape.layers and spec.params["gradient_checkpointing"]:
                problems.append(
                    Problem("gradient_checkpointing and recompute_layers disagree. Set only one.")
                )
        return problems

    def warnings(self, spec: JobSpec, given: Mapping[str, Any]) -> list[str]:
        """What the user should know of a job that will run."""
        found = list(self.group.of(spec.params).warnings(spec))
        defaults = self.defaults(spec.model_size, spec.dtype, spec.gpu_type)
        usual, batch = defaults.get("global_batch_size"), spec.params.get("global_batch_size")
        if usual and batch != usual and not given.keys() & {"global_batch_size", "grad_accum"}:
            found.append(f"its ranks cannot share {usual} sequences, so a step has {batch}.")
        is_auto = given.get("recompute_layers", defaults.get("recompute_layers")) == AUTO
        is_blind = is_auto and "gradient_checkpointing" not in given and not self._can_fit(spec)
        if is_blind and spec.hardware.is_gpu:
            unknown = "the model's shape" if spec.device_memory_gb else "device_memory_gb"
            found.append(
                f"{unknown} is unknown, so every block is recomputed. If there is room, a lower "
                "recompute_layers is faster."
            )
        return found

    def knows_model(self, spec: JobSpec) -> bool:
        """False for a hub model other than the size's own, whose shape only the job will see."""
        own = self.defaults(spec.model_size, spec.dtype, spec.gpu_type).get("model")
        return self.downloads(spec).get("model") in (None, own)

    def modules(self, spec: JobSpec) -> list[str]:
        """The core's libraries, and the workload's own when a parameter matches their pattern."""
        own = [
            module
            for module, when in (self._metadata.get("modules") or {}).items()
            if not when or any(re.fullmatch(when[name], str(spec.params[name])) for name in when)
        ]
        return self.group.of(spec.params).modules(spec) + own

    def downloads(self, spec: JobSpec) -> dict[str, str]:
        """The parameters that name something on the hub."""
        named = {name: value for name, value in spec.params.items() if self.params[name].path}
        return {k: v for k, v in named.items() if v not in (RANDOM, SYNTHETIC) and v[0] != "/"}

    def _resolved(self, spec: JobSpec, given: Mapping[str, Any]) -> JobSpec:
        spec = replace(spec, params={**spec.params, **given})
        return replace(spec, params={**spec.params, **self.group.derived(spec, given), **given})

    def _can_fit(self, spec: JobSpec) -> bool:
        """Whether the estimate is good enough to act on: only for the size's own kind of model."""
        if not (spec.device_memory_gb and self.knows_model(spec) and shape_of(spec)):
            return False
        own, trained = spec.architecture or {}, architecture_of(spec) or {}
        return own.get("model_type") == trained.get("model_type")

    def _fitted(self, unresolved: JobSpec, given: Mapping[str, Any]) -> JobSpec:
        """The first of the size's layouts that is valid and fits, or else the plain defaults."""
        size = self.sizes.get(unresolved.model_size) or {}
        listed = size.get("gpu_layouts") if unresolved.hardware.is_gpu else None
        layouts = [
            self._resolved(with_params(unresolved, **layout), given)
            for layout in map(self.parse, listed or [])
            if not layout.keys() & given.keys()
        ]
        valid = [spec for spec in layouts if all(p.forceable for p in self.problems(spec))]
        spec = first_that_fits([*valid, self._resolved(unresolved, given)])
        if spec.params["merge_micro_batches"] and not given.keys() & {"batch_size", "grad_accum"}:
            return with_largest_micro_batch(spec)
        return spec

    def _with_recomputation_counted(self, spec: JobSpec, given: Mapping[str, Any]) -> JobSpec:
        """Leaves no `auto`, and has recompute_layers agree with gradient_checkpointing."""
        if spec.params["recompute_layers"] == AUTO:
            # Nothing tells what fits. A slow job is better than a lost one, and a host has room.
            recomputes = spec.gpu_type != CPU or spec.params["gradient_checkpointing"]
            spec = with_params(spec, gradient_checkpointing=recomputes, recompute_layers=0)
        if spec.params["gradient_checkpointing"] and given.get("recompute_layers", AUTO) == AUTO:
            shape = shape_of(spec) if self.knows_model(spec) else None
            spec = with_params(spec, recompute_layers=shape.layers if shape else 0)
        return spec

    def _param(self, name: str) -> Param:
        if name not in self.params:
            raise UserError(
                f"{self.key} has no parameter '{name}'.{suggest(name, self.params)} "
                f"`llmb-run list -w {self.key}` shows them all."
            )
        return self.params[name]


def _typed(value: Any) -> Any:
    """Numbers and booleans in place of their text, whichever YAML reader gave the value."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
