"""Resolving a job's parameters from a native workload's metadata.yaml.

Both the launcher and a train.py started by hand use this module, so they always agree.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.hardware import ANY_GPU, Hardware, hardware_of
from llmb_run.contract.kinds.base import JobDraft, Resolved
from llmb_run.contract.kinds.registry import kind_class
from llmb_run.contract.model.config_file import Hub
from llmb_run.contract.params.base import AUTO, MANUAL, RANDOM, SYNTHETIC, Param, Problem, is_unseen
from llmb_run.contract.params.extra import extra_param, with_types
from llmb_run.contract.paths import FOLDER_SEPARATOR
from llmb_run.contract.records.spec import JobSpec

_PROCESS_GROUP = Param("run.process_group", bool, True, "whether the ranks work together")


def _no_hub(model: str, may_download: bool) -> None:
    return None


class ParamSchema:
    """A workload's parameters and sizes, from which it builds the spec of each job.

    Paths are checked, except under `unseen_root`, a folder that only the job can see.
    """

    def __init__(self, metadata: Mapping[str, Any], unseen_root: str | None = None) -> None:
        general = metadata["general"]
        self.key = f"{general['workload_type']}_{general['workload']}"
        written = (metadata.get("run") or {}).get("process_group")
        process_group = None if written is None else _PROCESS_GROUP.parse(written)
        self.kind = kind_class(general["workload_type"], process_group, self.key)(metadata)
        self.sizes: Mapping[str, Any] = metadata.get("sizes") or {}
        self.environment_params: Mapping[str, str] = metadata.get("environment_params") or {}
        self._metadata = metadata
        self._unseen_root = unseen_root
        self._defaults: dict[tuple[str, str, str], dict[str, Any]] = {}
        self._architectures = {
            name: with_types((size or {}).get("architecture")) for name, size in self.sizes.items()
        }
        self.params = self.kind.params.declared()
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
        """Return the parameters that these variables set, as listed in `environment_params`."""
        found = {}
        for variable, name in self.environment_params.items():
            if variable in environment:
                try:
                    found[name] = self._param(name).parse(environment[variable], self._unseen_root)
                except UserError as error:
                    raise UserError(f"{variable}: {error}") from None
        return found

    def defaults(self, size: str, dtype: str, gpu_type: str) -> dict[str, Any]:
        """Return the kind's defaults, overridden by the workload's and then by the size's."""
        if (size, dtype, gpu_type) not in self._defaults:
            values = {name: declared.default for name, declared in self.params.items()}
            for level in (self._metadata, self._size(size)):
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
        """Return the spec from `resolve`, without reading anything from the hub."""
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
        """Resolve every parameter. `given` has the user's parsed values, which take priority."""
        hardware = hardware or hardware_of(gpu_type)
        defaults = self.defaults(size, dtype, gpu_type)
        model = given.get("model", defaults.get("model"))
        stand_in = self._size(size).get("stand_in")
        default = JobSpec(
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
        listed = self._size(size).get("gpu_layouts") if default.hardware.is_gpu else None
        layouts = [layout for layout in map(self.parse, listed or []) if not layout.keys() & given]
        return self.kind.resolve(JobDraft(default, given, hardware, hub, layouts))

    def defaults_fit(
        self, size: str, dtype: str, scale: int, gpu_type: str, hardware: Hardware
    ) -> bool:
        """Return whether a job with the default parameters fits in device memory."""
        is_searched = self.defaults(size, dtype, gpu_type).get("layout") == AUTO
        # The search is slow, so first try the size's own layout, which usually fits.
        tries: list[dict[str, Any]] = [{"layout": MANUAL}, {}] if is_searched else [{}]
        specs = (self.spec(size, dtype, scale, gpu_type, given, hardware) for given in tries)
        return any(map(self.kind.fits, specs))

    def takes_config(self, size: str) -> bool:
        """Return whether the size reads its architecture from the `model` parameter."""
        return self.kind.takes_config(self.params, self._architectures.get(size))

    def problems(self, spec: JobSpec) -> list[Problem]:
        """Return what would make the job fail or give misleading results."""
        found = self.kind.problems(spec)
        if not is_unseen(str(spec.params.get("dataset")), self._unseen_root):
            found += self.kind.params.of(spec.params).dataset_problems()
        return found

    def warnings(self, spec: JobSpec, given: Mapping[str, Any]) -> list[str]:
        """Return warnings about a job that will run."""
        default = replace(
            spec,
            params=self.defaults(spec.model_size, spec.dtype, spec.gpu_type),
            architecture=self._architectures.get(spec.model_size),
        )
        return self.kind.warnings(spec, default, given)

    def modules(self, spec: JobSpec) -> list[str]:
        """Return the modules that the job imports: the kind's, and those under `modules`.

        A module that is listed with patterns is needed only if a parameter matches one of them.
        """
        needed = self.kind.params.of(spec.params).modules(spec)
        for module, patterns in (self._metadata.get("modules") or {}).items():
            if not patterns or any(
                re.fullmatch(pattern, str(spec.params[name])) for name, pattern in patterns.items()
            ):
                needed.append(module)
        return needed

    def downloads(self, spec: JobSpec) -> dict[str, str]:
        """Return the parameters that name something to download from the hub."""
        return {
            name: value for name, value in self.inputs(spec).items() if not value.startswith("/")
        }

    def inputs(self, spec: JobSpec) -> dict[str, str]:
        """Return the parameters that name a path or a hub id which the job reads."""
        in_the_spec = "model" if self.takes_config(spec.model_size) else None
        return {
            name: value
            for name, value in spec.params.items()
            if self.params[name].path and value not in (RANDOM, SYNTHETIC) and name != in_the_spec
        }

    def folders(self, spec: JobSpec) -> list[str]:
        """Return the folders that the job's parameters tell it to write to."""
        values = (value for name, value in spec.params.items() if self.params[name].folders)
        return [folder for value in values for folder in value.split(FOLDER_SEPARATOR)]

    def _size(self, name: str) -> Mapping[str, Any]:
        return self.sizes.get(name) or {}

    def _param(self, name: str) -> Param:
        if name not in self.params:
            raise UserError(
                f"{self.key} has no parameter '{name}'.{suggest(name, self.params)} "
                f"`llmb-run list -w {self.key}` shows them all."
            )
        return self.params[name]
