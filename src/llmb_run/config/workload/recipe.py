"""One workload's folder, native or outside, and the scales at which it runs on a device."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmb_run.config.models import validate
from llmb_run.config.workload.metadata import GpuConfig, Metadata, ModelConfig, drop_ignored_dtypes
from llmb_run.contract.errors import UserError
from llmb_run.contract.hardware import ANY_GPU, CPU, Hardware, hardware_of
from llmb_run.contract.records.spec import NATIVE, JobSpec
from llmb_run.contract.sections import Section
from llmb_run.contract.text import as_list
from llmb_run.yamlfile import read_metadata

# The trainer's parameters and memory estimate are slow to import, and outside recipes need neither.
if TYPE_CHECKING:
    from llmb_run.contract.kinds.schema import ParamSchema

METADATA_FILE = "metadata.yaml"
_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel carries the workloads inside the package; a checkout keeps them beside src/.
BUNDLED = (
    _PACKAGE / "workloads"
    if (_PACKAGE / "workloads").is_dir()
    else _PACKAGE.parents[1] / "workloads"
)


@dataclass(frozen=True)
class SupportedScales:
    """The scales at which one size runs in one dtype."""

    size: str
    dtype: str
    scales: tuple[int, ...]
    exact: bool
    proxy_scales: tuple[int, ...]
    # Left out of discovery. That includes a CPU size on another device, where it is only a smoke
    # test.
    by_name_only: bool = False
    # If True, it also runs at unlisted scales when asked for by name, provided that they are valid.
    any_scale: bool = False

    def narrowed(self, proxy: bool, exact: bool) -> "SupportedScales":
        """Return the scales that are allowed under --proxy or --exact-scales."""
        if proxy:
            return replace(self, scales=self.proxy_scales, exact=True)
        return replace(self, exact=True) if exact else self

    def allows(self, scale: int) -> bool:
        """Return whether the scale is listed, or is above a list that is not exact."""
        if scale in self.scales:
            return True
        return not self.exact and bool(self.scales) and scale > self.scales[-1]

    def allows_by_name(self, scale: int) -> bool:
        """Return whether the scale is allowed when the user names this workload and size."""
        return self.allows(scale) or (self.any_scale and not self.exact)

    def describe_scales(self) -> str:
        """Return the scales as text for a message, such as "8, 16 (or more)"."""
        if not self.scales:
            return "none"
        limit = "exact" if self.exact else "or more"
        return f"{', '.join(map(str, self.scales))} ({limit})"


class Recipe:
    """A workload's folder and metadata, which is validated only when it is first used."""

    def __init__(self, path: Path, data: Section, unseen_root: str | None = None) -> None:
        self.path = path
        self.folder = path.parent
        self.key = f"{data['general']['workload_type']}_{data['general']['workload']}"
        self.data = data
        self._unseen_root = unseen_root
        self.ignored_dtypes = drop_ignored_dtypes(data)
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
        return validate(Metadata, self.data, self.path)

    @property
    def native(self) -> bool:
        """Whether llmb-run launches it itself. An outside recipe has its own script."""
        return self.metadata.run.launcher_type == NATIVE

    @property
    def script(self) -> str:
        """The name of the file that starts the workload."""
        default = "train.py" if self.native else "launch.sh"
        return self.metadata.run.launch_script or default

    @cached_property
    def script_text(self) -> str:
        """The text of the launch script, or an empty string if it is missing."""
        path = self.folder / self.script
        return path.read_text(errors="replace") if path.is_file() else ""

    @cached_property
    def schema(self) -> "ParamSchema":
        """A native workload's parameters."""
        from llmb_run.contract.kinds.schema import ParamSchema

        try:
            return ParamSchema(self.data, self._unseen_root)
        except UserError as error:
            raise UserError(*(f"{self.path}: {problem}" for problem in error.problems)) from None

    @property
    def bundled(self) -> bool:
        """Whether it comes with llmb-run."""
        return BUNDLED in self.path.parents

    def gpu_config(self, gpu_type: str) -> GpuConfig:
        """Return the entry for this device, or else the one for any GPU."""
        configs = self.metadata.run.gpu_configs
        return configs.get(ANY_GPU if self._is_generic(gpu_type) else gpu_type) or GpuConfig()

    def supported_scales(
        self, gpu_type: str, hardware: Hardware | None = None
    ) -> list[SupportedScales]:
        """Return the scales of each size and dtype on a device, in the order of the metadata.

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
        """Return the spec of a job with the default parameters, at the first listed scale."""
        scale = supported.scales[0] if supported.scales else 1
        return self.schema.spec(supported.size, supported.dtype, scale, gpu_type, {}, hardware)

    def sizes(self) -> list[str]:
        """Return the names of the sizes on all devices."""
        gpus = self.metadata.run.gpu_configs.values()
        return list(dict.fromkeys(entry.model_size for gpu in gpus for entry in gpu.model_configs))

    def own_model_size(self) -> str | None:
        """Return the workload's only size if it trains a model that the user names, else None."""
        sizes = self.sizes()
        takes_model = self.native and len(sizes) == 1 and self.schema.takes_config(sizes[0])
        return sizes[0] if takes_model else None

    def images(self, gpu_type: str) -> list[str]:
        """Return the container images that the recipe names for this device."""
        return [entry["url"] for entry in self.image_entries(gpu_type)]

    def image_entries(self, gpu_type: str) -> list[dict[str, Any]]:
        """Return each image for this device, with its `url` and any `name` for its file."""
        listed = as_list(for_gpu(self.metadata.container.get("images"), gpu_type) or [])
        return [
            {"url": "", **image} if isinstance(image, dict) else {"url": image} for image in listed
        ]

    def _is_generic(self, gpu_type: str) -> bool:
        """Whether this device uses the entry for any GPU."""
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
        """Return a native workload's CPU-only sizes, which run anywhere as smoke tests."""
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

        def is_too_small(scale: int) -> bool:
            return not self.schema.defaults_fit(
                option.size, option.dtype, scale, gpu_type, hardware
            )

        return replace(option, scales=tuple(dropwhile(is_too_small, option.scales)))

    def _listed(self, entries: list[ModelConfig]) -> list[SupportedScales]:
        options = []
        for entry in entries:
            for dtype, of_dtype in entry.dtypes.items():
                own = of_dtype.model_dump(exclude_none=True) if of_dtype else {}
                options.append(
                    SupportedScales(
                        size=entry.model_size,
                        dtype=dtype,
                        scales=_ordered(own.get("scales", entry.scales)),
                        exact=own.get("exact_scales", entry.exact_scales),
                        proxy_scales=_ordered(own.get("proxy_scales", entry.proxy_scales)),
                        by_name_only=entry.by_name_only,
                        any_scale=self.bundled,
                    )
                )
        return options


def _with_dtypes_of(hardware: Hardware, entry: ModelConfig) -> ModelConfig:
    """Return the entry with only the dtypes that this device has, or else with its fallback."""
    dtypes = {name: scales for name, scales in entry.dtypes.items() if name in hardware.dtypes}
    if not dtypes and entry.fallback_dtype in hardware.dtypes:
        dtypes = {entry.fallback_dtype: None}
    return entry.model_copy(update={"dtypes": dtypes})


def _ordered(scales: list[int]) -> tuple[int, ...]:
    return tuple(sorted(set(scales)))


def for_gpu(value: Any, gpu_type: str) -> Any:
    """Pick this device's value from a `by_gpu` mapping. Other values pass unchanged."""
    if isinstance(value, dict) and isinstance(value.get("by_gpu"), dict):
        return value["by_gpu"].get(gpu_type, value["by_gpu"].get("default"))
    return value


def size_order(size: str) -> tuple[float, str]:
    """Return a sort key that puts 8b before 70b before 1t, and names after numbers."""
    number = re.fullmatch(r"(\d+(?:\.\d+)?)([mbt])", size.lower())
    if not number:
        return float("inf"), size
    unit = {"m": 1e6, "b": 1e9, "t": 1e12}[number[2]]
    return float(number[1]) * unit, size
