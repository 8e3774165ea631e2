"""The model of a workload's metadata.yaml."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from llmb_run.config.models import Count, Environment, Listed, Model, Name
from llmb_run.config.resources import Resources
from llmb_run.contract.kinds.registry import KINDS
from llmb_run.contract.records.spec import NATIVE
from llmb_run.contract.sections import Section
from llmb_run.contract.text import as_list

# The only keys that NVIDIA's llmb-run reads when `dtypes` is a mapping.
OUTSIDE_MAPPED_DTYPES = ("fp8", "bf16", "nvfp4", "mxfp4")

Scales = Annotated[list[Count], Listed]


class _OpenModel(Model):
    open_ended = True


class General(_OpenModel):
    """The `general` section. The workload's key is `workload_type`, `_` and `workload`."""

    workload: str
    workload_type: str = Field(
        description=f"{', '.join(KINDS)}, or any other name for a workload with its own code."
    )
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
    """Convert any form of `dtypes` to a mapping. None means the model config's scales."""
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
    # Under any_gpu, the dtype for a GPU that supports none of `dtypes`.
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
    # False for a check, which runs one process on each node. None leaves it to the workload's kind.
    process_group: bool | None = None


class Size(_OpenModel):
    """The resources that one size needs. ParamSchema reads its parameters and architecture."""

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
class IgnoredDtype:
    """A key of an outside recipe's `dtypes` mapping that is not read as a dtype."""

    gpu_type: str
    name: str
    line: int


def drop_ignored_dtypes(data: Section) -> list[IgnoredDtype]:
    """Remove the keys of an outside recipe's `dtypes` mappings that NVIDIA's llmb-run ignores.

    Such recipes were only ever run with that rule, and some have misplaced keys there.
    """
    run = _subsection(data, "run")
    if str(run.get("launcher_type") or NATIVE).strip().lower() == NATIVE:
        return []
    # Find all of them before removing any, since devices may share a mapping through an alias.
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
    """Return the mapping under a key of unvalidated data, or an empty one."""
    value = data.get(key) if isinstance(data, Section) else None
    return value if isinstance(value, Section) else Section()
