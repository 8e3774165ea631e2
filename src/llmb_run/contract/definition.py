"""The parameters and sizes in a native workload's metadata.yaml.

The launcher and a train.py started by hand both resolve jobs here, so they cannot disagree.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.finetune import FinetuneParams
from llmb_run.contract.params import RANDOM, SYNTHETIC, TYPES, Param, Problem
from llmb_run.contract.pretrain import PretrainParams
from llmb_run.contract.ranks import RankParams
from llmb_run.contract.spec import JobSpec

GROUPS: dict[str, type[RankParams]] = {"finetune": FinetuneParams, "pretrain": PretrainParams}


class Definition:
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
                values |= self.parse(level.get("params") or {})
                values |= self.parse((level.get("params_by_dtype") or {}).get(dtype) or {})
                values |= self.parse((level.get("params_by_gpu") or {}).get(gpu_type) or {})
            self._defaults[size, dtype, gpu_type] = values
        return self._defaults[size, dtype, gpu_type]

    def spec(
        self, size: str, dtype: str, scale: int, gpu_type: str, given: Mapping[str, Any]
    ) -> JobSpec:
        """`given` holds the user's parameters, already parsed."""
        defaults = self.defaults(size, dtype, gpu_type)
        model = given.get("model", defaults.get("model"))
        stand_in = (self.sizes.get(size) or {}).get("stand_in")
        spec = JobSpec(
            workload=self.key,
            model_size=size,
            dtype=dtype,
            scale=scale,
            gpu_type=gpu_type,
            params={**defaults, **given},
            architecture=self._architectures.get(size),
            stand_ins=[stand_in] if stand_in and model == defaults.get("model") else [],
        )
        return replace(spec, params={**defaults, **self.group.derived(spec, given), **given})

    def problems(self, spec: JobSpec) -> list[Problem]:
        return list(self.group.of(spec.params).problems(spec))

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
