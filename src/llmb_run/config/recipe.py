"""One workload's metadata.yaml, whether it is a native workload or an outside recipe."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field

from llmb_run.config.models import Count, Environment, Listed, Model, Name, as_list, validate
from llmb_run.config.resources import Resources
from llmb_run.contract.errors import UserError
from llmb_run.contract.hardware import ANY_GPU, CPU, Hardware, hardware_of
from llmb_run.contract.sections import Section
from llmb_run.contract.spec import NATIVE, JobSpec
from llmb_run.yamlfile import read_metadata

# The trainer's parameters and memory estimate are slow to import, and outside recipes need neither.
if TYPE_CHECKING:
    from llmb_run.contract.param_schema import ParamSchema

METADATA_FILE = "metadata.yaml"
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the workloads inside the package; a checkout keeps them beside src/.
BUNDLED = (
    _PACKAGE / "workloads"
    if (_PACKAGE / "workloads").is_dir()
    else _PACKAGE.parents[1] / "workloads"
)
# The only keys that NVIDIA's llmb-run reads when `dtypes` is a mapping.
OUTSIDE_MAPPED_DTYPES = ("fp8", "bf16", "nvfp4", "mxfp4")

Scales = Annotated[list[Count], Listed]


class _OpenModel(Model):
    open_ended = True


class General(_OpenModel):
    """What the workload is. Its key is `workload_type` and `workload`, joined by `_`."""

    workload: str
    workload_type: str
    framework: str | None = None
    model: str | None = None
    gsw_version: str | None = None
    description: str | None = None


class DtypeScales(_OpenModel):
    """The scales of one dtype, where they differ from its model config's."""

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
    }


class ModelConfig(_OpenModel):
    """One size on one device, with its dtypes and scales."""

    model_size: str
    dtypes: Annotated[dict[Name, DtypeScales | None], BeforeValidator(_dtype_mapping)] = {}
    scales: Scales = []
    exact_scales: bool = False
    proxy_scales: Scales = []
    by_name_only: bool = False
    # Under any_gpu, for a GPU that has none of `dtypes`.
    fallback_dtype: Name | None = None


class GpuConfig(_OpenModel):
    """What the workload runs on one type of device."""

    model_configs: list[ModelConfig] = []
    environment: Environment = {}


class RunSettings(_OpenModel):
    """The `run` section: how the workload is launched, and on which devices."""

    launcher_type: Name = NATIVE
    launch_script: str | None = None
    gpu_configs: dict[Name, GpuConfig] = {}
    resources: Resources = Field(default_factory=Resources)
    node_logs: bool = False
    # False for a check, which runs once on each node, alone.
    process_group: bool = True


class Size(_OpenModel):
    """What one size needs of a node. ParamSchema reads its parameters and architecture."""

    resources: Resources = Field(default_factory=Resources)
    host_memory_gb_per_rank: float = 32
    gpu_layouts: list[dict[str, Any]] = []


class Metadata(_OpenModel):
    """The whole of a metadata.yaml."""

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
    # Left out of discovery. A CPU size on another device is, since it is only a smoke test there.
    by_name_only: bool = False
    # Asked for by name, it runs at unlisted scales too, if they divide and it fits.
    any_scale: bool = False

    def narrowed(self, proxy: bool, exact: bool) -> "SupportedScales":
        """What remains under --proxy or --exact-scales."""
        if proxy:
            return replace(self, scales=self.proxy_scales, exact=True)
        return replace(self, exact=True) if exact else self

    def allows(self, scale: int) -> bool:
        """Whether the scale is listed, or above the largest of a list that is not exact."""
        if scale in self.scales:
            return True
        return not self.exact and bool(self.scales) and scale > self.scales[-1]

    def allows_by_name(self, scale: int) -> bool:
        """Whether the scale is allowed when the user names this workload and size."""
        return self.allows(scale) or (self.any_scale and not self.exact)

    def describe_scales(self) -> str:
        """The scales for a message, such as "8, 16 (or more)"."""
        if not self.scales:
            return "none"
        limit = "exact" if self.exact else "or more"
        return f"{', '.join(map(str, self.scales))} ({limit})"


@dataclass(frozen=True)
class IgnoredDtype:
    """A key of an outside recipe's `dtypes` mapping that is not read as a dtype."""

    gpu_type: str
    name: str
    line: int


class Recipe:
    """A workload's folder and metadata, which is validated only when it is first used."""

    def __init__(self, path: Path, data: Section, unseen_root: str | None = None) -> None:
        self.path = path
        self.folder = path.parent
        self.key = f"{data['general']['workload_type']}_{data['general']['workload']}"
        self._data = data
        self._unseen_root = unseen_root
        self.ignored_dtypes = _drop_ignored_dtypes(data)
        self._supported_scales: dict[Hashable, list[SupportedScales]] = {}

    @classmethod
    def read(cls, path: Path, unseen_root: str | None = None) -> "Recipe":
        """Read a metadata.yaml, checking only that it names its workload.

        `unseen_root` is a folder that only jobs can see, so paths under it are not checked.
        """
        data = read_metadata(path)
        general = data.get("general")
        if not isinstance(general, dict) or not (
            general.get("workload") and general.get("workload_type")
        ):
            raise UserError(f"{path}:1: general.workload or general.workload_type is missing.")
        return cls(path, data, unseen_root)

    @cached_property
    def metadata(self) -> Metadata:
        return validate(Metadata, self._data, self.path)

    @property
    def native(self) -> bool:
        """Whether it runs on our core, as opposed to an outside recipe with its own script."""
        return self.metadata.run.launcher_type == NATIVE

    @property
    def script(self) -> str:
        """The name of the file that starts the workload."""
        default = "train.py" if self.native else "launch.sh"
        return self.metadata.run.launch_script or default

    @cached_property
    def schema(self) -> "ParamSchema":
        """A native workload's parameters."""
        from llmb_run.contract.param_schema import ParamSchema

        try:
            return ParamSchema(self._data, self._unseen_root)
        except UserError as error:
            raise UserError(*(f"{self.path}: {problem}" for problem in error.problems)) from None

    @property
    def bundled(self) -> bool:
        """Whether it comes with llmb-run."""
        return BUNDLED in self.path.parents

    def gpu_config(self, gpu_type: str) -> GpuConfig:
        """The entry for this device, or else the one for any GPU."""
        configs = self.metadata.run.gpu_configs
        return configs.get(ANY_GPU if self._is_generic(gpu_type) else gpu_type) or GpuConfig()

    def supported_scales(
        self, gpu_type: str, hardware: Hardware | None = None
    ) -> list[SupportedScales]:
        """The scales of each size and dtype on a device, in the order of the metadata.

        `hardware` is the device as a cluster's config describes it.
        """
        hardware = hardware or hardware_of(gpu_type)
        key = (gpu_type, hardware.memory_gb, hardware.dtypes, hardware.is_described)
        if key not in self._supported_scales:
            on_device = self._on_device(gpu_type, hardware)
            self._supported_scales[key] = [*on_device, *self._cpu_sizes_beside(on_device)]
        return self._supported_scales[key]

    def smallest_spec(
        self, supported: SupportedScales, gpu_type: str, hardware: Hardware
    ) -> JobSpec:
        """The spec of a job with the default parameters, at the first listed scale."""
        scale = supported.scales[0] if supported.scales else 1
        return self.schema.spec(supported.size, supported.dtype, scale, gpu_type, {}, hardware)

    def sizes(self) -> list[str]:
        """The names of the sizes on all devices together."""
        gpus = self.metadata.run.gpu_configs.values()
        return list(dict.fromkeys(entry.model_size for gpu in gpus for entry in gpu.model_configs))

    def images(self, gpu_type: str) -> list[str]:
        """The container images that the recipe names for this device."""
        listed = as_list(for_gpu(self.metadata.container.get("images"), gpu_type) or [])
        return [image.get("url", "") if isinstance(image, dict) else image for image in listed]

    def _is_generic(self, gpu_type: str) -> bool:
        """Whether this device takes the entry for any GPU."""
        configs = self.metadata.run.gpu_configs
        is_unlisted = ANY_GPU in configs and gpu_type not in configs
        return is_unlisted and self.native and hardware_of(gpu_type).is_gpu

    def _on_device(self, gpu_type: str, hardware: Hardware) -> list[SupportedScales]:
        entries = self.gpu_config(gpu_type).model_configs
        if not self._is_generic(gpu_type):
            return self._listed(entries)
        if not hardware.is_described:
            return []
        listed = self._listed([_with_dtypes_of(hardware, entry) for entry in entries])
        return [self._from_first_fit(option, gpu_type, hardware) for option in listed]

    def _cpu_sizes_beside(self, on_device: list[SupportedScales]) -> list[SupportedScales]:
        """A native workload's other sizes for the CPU, which run anywhere as smoke tests."""
        if not self.native:
            return []
        sizes = {option.size for option in on_device}
        return [
            replace(option, by_name_only=True)
            for option in self._listed(self.gpu_config(CPU).model_configs)
            if option.size not in sizes
        ]

    def _from_first_fit(
        self, option: SupportedScales, gpu_type: str, hardware: Hardware
    ) -> SupportedScales:
        """Drop the scales below the first at which the job fits in the device's memory."""
        from llmb_run.contract.fitting import fits

        def is_too_small(scale: int) -> bool:
            spec = self.schema.spec(option.size, option.dtype, scale, gpu_type, {}, hardware)
            return not fits(spec)

        return replace(option, scales=tuple(dropwhile(is_too_small, option.scales)))

    def _listed(self, entries: list[ModelConfig]) -> list[SupportedScales]:
        options = []
        for entry in entries:
            for dtype, of_dtype in entry.dtypes.items():
                scales = entry.scales
                exact = entry.exact_scales
                proxy_scales = entry.proxy_scales
                if of_dtype is not None:
                    scales = of_dtype.scales
                    if of_dtype.exact_scales is not None:
                        exact = of_dtype.exact_scales
                    if of_dtype.proxy_scales is not None:
                        proxy_scales = of_dtype.proxy_scales
                options.append(
                    SupportedScales(
                        size=entry.model_size,
                        dtype=dtype,
                        scales=_ordered(scales),
                        exact=exact,
                        proxy_scales=_ordered(proxy_scales),
                        by_name_only=entry.by_name_only,
                        any_scale=self.bundled,
                    )
                )
        return options


def _with_dtypes_of(hardware: Hardware, entry: ModelConfig) -> ModelConfig:
    """The entry with only the dtypes that this device has, or else with its fallback."""
    dtypes = {name: scales for name, scales in entry.dtypes.items() if name in hardware.dtypes}
    if not dtypes and entry.fallback_dtype in hardware.dtypes:
        dtypes = {entry.fallback_dtype: None}
    return entry.model_copy(update={"dtypes": dtypes})


def _drop_ignored_dtypes(data: Section) -> list[IgnoredDtype]:
    """Remove from an outside recipe's `dtypes` mappings what NVIDIA's llmb-run would not read.

    Such recipes were only ever run with that rule, and some have misplaced keys there.
    """
    run = _subsection(data, "run")
    if str(run.get("launcher_type") or NATIVE).strip().lower() == NATIVE:
        return []
    # All are found before any is removed, since devices may share a mapping through an alias.
    found = [
        (dtypes, IgnoredDtype(gpu_type.lower(), name, dtypes.lines[name]))
        for gpu_type, dtypes in _dtype_mappings(_subsection(run, "gpu_configs"))
        for name in dtypes
        if name.lower() not in OUTSIDE_MAPPED_DTYPES
    ]
    for dtypes, ignored in found:
        dtypes.pop(ignored.name, None)
    return [ignored for _, ignored in found]


def _dtype_mappings(gpu_configs: Section) -> Iterator[tuple[str, Section]]:
    for gpu_type in gpu_configs:
        entries = _subsection(gpu_configs, gpu_type).get("model_configs")
        if isinstance(entries, list):
            for entry in entries:
                yield gpu_type, _subsection(entry, "dtypes")


def _subsection(data: Any, key: str) -> Section:
    """The mapping under a key of data that is not validated yet. Empty if there is none."""
    value = data.get(key) if isinstance(data, Section) else None
    return value if isinstance(value, Section) else Section()


def _ordered(scales: list[int]) -> tuple[int, ...]:
    return tuple(sorted(set(scales)))


def for_gpu(value: Any, gpu_type: str) -> Any:
    """Pick this device's value from a `by_gpu` mapping. Other values pass unchanged."""
    if isinstance(value, dict) and isinstance(value.get("by_gpu"), dict):
        return value["by_gpu"].get(gpu_type, value["by_gpu"].get("default"))
    return value


def size_order(size: str) -> tuple[float, str]:
    """A sort key that puts 8b before 70b before 1t, and names after numbers."""
    number = re.fullmatch(r"(\d+(?:\.\d+)?)([mbt])", size.lower())
    if not number:
        return float("inf"), size
    unit = {"m": 1e6, "b": 1e9, "t": 1e12}[number[2]]
    return float(number[1]) * unit, size
