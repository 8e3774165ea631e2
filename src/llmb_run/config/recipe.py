"""One workload's metadata.yaml, be it a native workload or an outside recipe."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import dropwhile
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from llmb_run.config.models import Count, Environment, Listed, Model, Name, as_list, validate
from llmb_run.config.resources import Resources
from llmb_run.config.yamlfile import MAX_DEPTH, Section, read_yaml
from llmb_run.contract.errors import UserError
from llmb_run.contract.fitting import fits
from llmb_run.contract.hardware import ANY_GPU, CPU, Hardware, hardware_of
from llmb_run.contract.params.schema import ParamSchema
from llmb_run.contract.spec import NATIVE, JobSpec

METADATA_FILE = "metadata.yaml"
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the workloads inside the package; a checkout keeps them beside src/.
BUNDLED = (
    _PACKAGE / "workloads"
    if (_PACKAGE / "workloads").is_dir()
    else _PACKAGE.parents[1] / "workloads"
)
_MAPPED_DTYPES = ("fp8", "bf16", "nvfp4", "mxfp4")

Scales = Annotated[list[Count], Listed]


class _OpenModel(Model):
    open_ended = True


class General(_OpenModel):
    workload: str
    workload_type: str
    framework: str | None = None
    model: str | None = None
    gsw_version: str | None = None
    description: str | None = None


class DtypeScales(_OpenModel):
    scales: Scales = []
    exact_scales: bool | None = None
    proxy_scales: Scales | None = None


def _dtype_mapping(value: Any) -> Any:
    """Every form of `dtypes` as a mapping, in which None shares the entry's scales."""
    if not isinstance(value, dict):
        names = as_list(value)
        is_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
        return dict.fromkeys(names) if is_names else value
    return {
        dtype: scales if isinstance(scales, dict) else {"scales": scales}
        for dtype, scales in value.items()
        if dtype.lower() in _MAPPED_DTYPES
    }


class ModelConfig(_OpenModel):
    model_size: str
    dtypes: Annotated[dict[Name, DtypeScales | None], BeforeValidator(_dtype_mapping)] = {}
    scales: Scales = []
    exact_scales: bool = False
    proxy_scales: Scales = []
    by_name_only: bool = False
    # Under any_gpu, for a GPU that has none of `dtypes`.
    fallback_dtype: Name | None = None


class GpuConfig(_OpenModel):
    model_configs: list[ModelConfig] = []
    environment: Environment = {}


class RunSettings(_OpenModel):
    launcher_type: Name = NATIVE
    launch_script: str | None = None
    gpu_configs: dict[Name, GpuConfig] = {}
    resources: Resources = Field(default_factory=Resources)
    node_logs: bool = False


class Size(_OpenModel):
    resources: Resources = Field(default_factory=Resources)
    host_memory_gb_per_rank: float = 32
    gpu_layouts: list[dict[str, Any]] = []


class Metadata(_OpenModel):
    general: General
    run: RunSettings = Field(default_factory=RunSettings)
    container: dict[str, Any] = {}
    tools: dict[str, Any] = {}
    sizes: dict[str, Size] = {}


@dataclass(frozen=True)
class SupportedScales:
    """The scales at which one size runs in one dtype."""

    size: str
    dtype: str
    scales: tuple[int, ...]
    exact: bool
    proxy_scales: tuple[int, ...]
    # For smoke tests, as a CPU size on another device is, and so never discovered.
    by_name_only: bool = False
    # Asked for by name, it runs at unlisted scales too, if they divide and it fits.
    any_scale: bool = False

    def narrowed(self, proxy: bool, exact: bool) -> "SupportedScales":
        if proxy:
            return replace(self, scales=self.proxy_scales, exact=True)
        return replace(self, exact=True) if exact else self

    def allows(self, scale: int) -> bool:
        return scale in self.scales or (
            not self.exact and bool(self.scales) and scale > self.scales[-1]
        )

    def allows_by_name(self, scale: int) -> bool:
        return self.allows(scale) or (self.any_scale and not self.exact)

    def describe_scales(self) -> str:
        listed = ", ".join(map(str, self.scales))
        return "none" if not listed else f"{listed} ({'exact' if self.exact else 'or more'})"


class Recipe:
    def __init__(self, path: Path, data: Section) -> None:
        self.path = path
        self.folder = path.parent
        self.key = f"{data['general']['workload_type']}_{data['general']['workload']}"
        self._data = data
        self._supported_scales: dict[Hashable, list[SupportedScales]] = {}

    @classmethod
    def read(cls, path: Path) -> "Recipe":
        data = read_yaml(path, repeats_to_depth=MAX_DEPTH)
        general = data.get("general")
        if not isinstance(general, dict) or not (
            general.get("workload") and general.get("workload_type")
        ):
            raise UserError(f"{path}:1: general.workload or general.workload_type is missing.")
        return cls(path, data)

    @cached_property
    def metadata(self) -> Metadata:
        return validate(Metadata, self._data, self.path)

    @property
    def native(self) -> bool:
        return self.metadata.run.launcher_type == NATIVE

    @property
    def script(self) -> str:
        return self.metadata.run.launch_script or ("train.py" if self.native else "launch.sh")

    @cached_property
    def schema(self) -> ParamSchema:
        try:
            return ParamSchema(self._data)
        except UserError as error:
            raise UserError(*(f"{self.path}: {problem}" for problem in error.problems)) from None

    @property
    def bundled(self) -> bool:
        return BUNDLED in self.path.parents

    def gpu_config(self, gpu_type: str) -> GpuConfig:
        """The device's own entry, or else the one for any GPU."""
        configs = self.metadata.run.gpu_configs
        return configs.get(ANY_GPU if self._is_generic(gpu_type) else gpu_type) or GpuConfig()

    def supported_scales(
        self, gpu_type: str, hardware: Hardware | None = None
    ) -> list[SupportedScales]:
        """In the order of the metadata. `hardware` is the device as a cluster's config has it."""
        hardware = hardware or hardware_of(gpu_type)
        key = (gpu_type, hardware.memory_gb, hardware.dtypes, hardware.is_described)
        if key not in self._supported_scales:
            supported_scales = self._listed(self.gpu_config(gpu_type))
            if self._is_generic(gpu_type):
                supported_scales = self._suited(gpu_type, hardware) if hardware.is_described else []
            sizes = {supported.size for supported in supported_scales}
            for supported in self._listed(self.gpu_config(CPU)) if self.native else ():
                if supported.size not in sizes:
                    supported_scales.append(replace(supported, by_name_only=True))
            self._supported_scales[key] = supported_scales
        return self._supported_scales[key]

    def smallest_spec(
        self, supported: SupportedScales, gpu_type: str, hardware: Hardware
    ) -> JobSpec:
        """The defaults, at the first listed scale."""
        scale = supported.scales[0] if supported.scales else 1
        return self.schema.spec(supported.size, supported.dtype, scale, gpu_type, {}, hardware)

    def sizes(self) -> list[str]:
        """On any device."""
        gpus = self.metadata.run.gpu_configs.values()
        return list(dict.fromkeys(entry.model_size for gpu in gpus for entry in gpu.model_configs))

    def images(self, gpu_type: str) -> list[str]:
        listed = as_list(for_gpu(self.metadata.container.get("images"), gpu_type) or [])
        return [image.get("url", "") if isinstance(image, dict) else image for image in listed]

    def _is_generic(self, gpu_type: str) -> bool:
        configs = self.metadata.run.gpu_configs
        is_unlisted = ANY_GPU in configs and gpu_type not in configs
        return is_unlisted and self.native and hardware_of(gpu_type).is_gpu

    def _suited(self, gpu_type: str, hardware: Hardware) -> list[SupportedScales]:
        """What is listed for any GPU, in the dtypes that this one has, from the scale that fits."""
        entries = []
        for entry in self.gpu_config(gpu_type).model_configs:
            dtypes = {name: own for name, own in entry.dtypes.items() if name in hardware.dtypes}
            if not dtypes and entry.fallback_dtype in hardware.dtypes:
                dtypes = {entry.fallback_dtype: None}
            entries.append(entry.model_copy(update={"dtypes": dtypes}))

        def is_too_few(supported: SupportedScales, scale: int) -> bool:
            spec = self.schema.spec(supported.size, supported.dtype, scale, gpu_type, {}, hardware)
            return not fits(spec)

        return [
            replace(
                supported, scales=tuple(dropwhile(partial(is_too_few, supported), supported.scales))
            )
            for supported in self._listed(GpuConfig.model_construct(model_configs=entries))
        ]

    def _listed(self, gpu: GpuConfig) -> list[SupportedScales]:
        supported_scales = []
        for entry in gpu.model_configs:
            for dtype, own in entry.dtypes.items():
                scales = own.scales if own else entry.scales
                exact = (
                    entry.exact_scales if not own or own.exact_scales is None else own.exact_scales
                )
                proxy = (
                    entry.proxy_scales if not own or own.proxy_scales is None else own.proxy_scales
                )
                supported_scales.append(
                    SupportedScales(
                        entry.model_size,
                        dtype,
                        _ordered(scales),
                        exact,
                        _ordered(proxy),
                        entry.by_name_only,
                        any_scale=self.bundled,
                    )
                )
        return supported_scales


def _ordered(scales: list[int]) -> tuple[int, ...]:
    return tuple(sorted(set(scales)))


def for_gpu(value: Any, gpu_type: str) -> Any:
    """A value that may be given `by_gpu`."""
    if isinstance(value, dict) and isinstance(value.get("by_gpu"), dict):
        return value["by_gpu"].get(gpu_type, value["by_gpu"].get("default"))
    return value


def size_order(size: str) -> tuple[float, str]:
    """Sorts 8b before 70b before 1t, and names after numbers."""
    number = re.fullmatch(r"(\d+(?:\.\d+)?)([mbt])", size.lower())
    unit = {"m": 1e6, "b": 1e9, "t": 1e12}
    return (float(number[1]) * unit[number[2]] if number else float("inf"), size)
