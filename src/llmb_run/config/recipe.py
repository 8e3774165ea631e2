"""One workload's metadata.yaml, be it a native workload or an outside recipe."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from llmb_run.config.models import Count, Environment, Listed, Model, Name, as_list, validate
from llmb_run.config.resources import Resources
from llmb_run.config.yamlfile import MAX_DEPTH, Section, read_yaml
from llmb_run.contract.definition import Definition
from llmb_run.contract.errors import UserError
from llmb_run.contract.hardware import CPU
from llmb_run.contract.spec import NATIVE

METADATA_FILE = "metadata.yaml"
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


class Metadata(_OpenModel):
    general: General
    run: RunSettings = Field(default_factory=RunSettings)
    container: dict[str, Any] = {}
    tools: dict[str, Any] = {}
    sizes: dict[str, Size] = {}


@dataclass(frozen=True)
class Offer:
    """The scales at which one size runs in one dtype."""

    size: str
    dtype: str
    scales: tuple[int, ...]
    exact: bool
    proxy_scales: tuple[int, ...]
    # For smoke tests, as a CPU size on another device is, and so never discovered.
    by_name_only: bool = False

    def narrowed(self, proxy: bool, exact: bool) -> "Offer":
        if proxy:
            return replace(self, scales=self.proxy_scales, exact=True)
        return replace(self, exact=True) if exact else self

    def allows(self, scale: int) -> bool:
        return scale in self.scales or (
            not self.exact and bool(self.scales) and scale > self.scales[-1]
        )

    def describe_scales(self) -> str:
        listed = ", ".join(map(str, self.scales))
        return "none" if not listed else f"{listed} ({'exact' if self.exact else 'or more'})"


class Recipe:
    def __init__(self, path: Path, data: Section) -> None:
        self.path = path
        self.folder = path.parent
        self.key = f"{data['general']['workload_type']}_{data['general']['workload']}"
        self._data = data
        self._offers: dict[str, list[Offer]] = {}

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
    def definition(self) -> Definition:
        try:
            return Definition(self._data)
        except UserError as error:
            raise UserError(*(f"{self.path}: {problem}" for problem in error.problems)) from None

    def offers(self, gpu_type: str) -> list[Offer]:
        """In the order of the metadata."""
        if gpu_type not in self._offers:
            offers = self._listed(gpu_type)
            sizes = {offer.size for offer in offers}
            for offer in self._listed(CPU) if self.native else ():
                if offer.size not in sizes:
                    offers.append(replace(offer, by_name_only=True))
            self._offers[gpu_type] = offers
        return self._offers[gpu_type]

    def sizes(self) -> list[str]:
        """On any device."""
        gpus = self.metadata.run.gpu_configs.values()
        return list(dict.fromkeys(entry.model_size for gpu in gpus for entry in gpu.model_configs))

    def images(self, gpu_type: str) -> list[str]:
        listed = as_list(for_gpu(self.metadata.container.get("images"), gpu_type) or [])
        return [image.get("url", "") if isinstance(image, dict) else image for image in listed]

    def _listed(self, gpu_type: str) -> list[Offer]:
        gpu = self.metadata.run.gpu_configs.get(gpu_type)
        offers = []
        for entry in gpu.model_configs if gpu else ():
            for dtype, own in entry.dtypes.items():
                scales = own.scales if own else entry.scales
                exact = (
                    entry.exact_scales if not own or own.exact_scales is None else own.exact_scales
                )
                proxy = (
                    entry.proxy_scales if not own or own.proxy_scales is None else own.proxy_scales
                )
                offers.append(
                    Offer(
                        entry.model_size,
                        dtype,
                        _ordered(scales),
                        exact,
                        _ordered(proxy),
                        entry.by_name_only,
                    )
                )
        return offers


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
