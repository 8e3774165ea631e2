"""cluster_config.yaml. The manual's tables and the JSON schema show the keys' descriptions."""

import contextlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo, create_model

from llmb_run.config.cluster.acceptance import AcceptanceSettings, near_misses
from llmb_run.config.cluster.schedulers import (
    ALL_SCHEDULERS,
    SCHEDULERS,
    WITH_SETTINGS,
    SchedulerSettings,
    SchedulerTraits,
    settings_class,
)
from llmb_run.config.cluster.slurm import SlurmSettings, read_slurm
from llmb_run.config.models import (
    Count,
    Environment,
    Listed,
    Location,
    Lower,
    Model,
    Name,
    located,
    matching,
    validate,
)
from llmb_run.config.resources import Resources
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.hardware import Hardware, hardware_of
from llmb_run.contract.paths import user_path
from llmb_run.contract.sections import Section
from llmb_run.yamlfile import read_yaml

CONFIG_FILE = "cluster_config.yaml"
LAUNCHER_KEYS = ("llmb_repo", "llmb_install", "gpu_type", "cluster_name")

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _image(image: str, info: ValidationInfo) -> str:
    """Expand the path of an image file. Anything else is a registry address, and stays as is."""
    is_file_name = image.endswith((".sqsh", ".sif")) and not re.search(r"^/|[:#]", image)
    if is_file_name or image.startswith(("~", "./", "../", "$")):
        return str(located(image, info))
    return image


def _read_section(value: Any, info: ValidationInfo) -> SchedulerSettings:
    """Validate a scheduler's own section. Its model is imported only if the file has one."""
    return settings_class(str(info.field_name)).model_validate(value, context=info.context)


# An entry such as `A B` or `A=value` would protect nothing.
_SECRET_NAME = matching(
    r"[A-Za-z_][\w.-]*", "must list only names, with commas between them, as in [MY_KEY, OTHER]"
)

# These two are made from the registry, which a type checker cannot follow.
if TYPE_CHECKING:
    _SchedulerName = str
    _SchedulerSections = Model
else:
    _SchedulerName = Literal[tuple(SCHEDULERS)]
    _SchedulerSections = create_model(
        "SchedulerSections",
        __base__=Model,
        **dict.fromkeys(WITH_SETTINGS, (Annotated[Any, AfterValidator(_read_section)], None)),
    )


class Container(Model):
    """The image that native jobs run in, and how it is started."""

    image: Annotated[str, AfterValidator(_image)] = Field(
        description="For Pyxis, `[USER@][REGISTRY#]IMAGE[:TAG]` or a squashfs file. For "
        "Apptainer, a SIF file or a sandbox."
    )
    runtime: Annotated[Literal["pyxis", "apptainer"], Lower] = Field(
        default="pyxis", description="`pyxis` or `apptainer`."
    )
    mounts: Annotated[list[str], Listed] = Field(
        default=[], description="More mounts, each as `SRC[:DST[:ro]]`."
    )
    workdir: str | None = Field(
        default=None, description="The working directory. Default: the run directory."
    )
    python: str = Field(default="python3", description="The image's Python.")

    @property
    def is_missing(self) -> bool:
        """Whether the image is a file that does not exist."""
        return self.image.startswith("/") and not Path(self.image).exists()


class WorkloadSettings(Model):
    """The config's settings for one workload."""

    venv_path: Location | None = Field(
        default=None, description="The Python environment of its jobs. Default: llmb-run's own."
    )
    venv_type: Annotated[Literal["venv", "uv", "conda"], Lower] | None = Field(
        default=None,
        description="`venv`, `uv` or `conda`. Recipes that submit their own jobs need it.",
    )
    environment: Environment = Field(default={}, description="Variables for this workload.")
    resources: Resources = Field(
        default_factory=Resources, description="Resources for this workload."
    )
    container: Container | None = Field(default=None, description="A container for this workload.")


class Workloads(Model):
    """The `workloads` section: which are installed, and their settings."""

    installed: Annotated[list[str], Listed] | None = Field(
        default=None,
        description="The workloads that you can run. Without this key and `llmb_repo`, every "
        "bundled one.",
    )
    config: dict[str, WorkloadSettings | None] = Field(
        default={}, description="Settings for single workloads, by key."
    )


class InstallSection(Model):
    """The `install` section. Only the nodes' architecture is read from it."""

    open_ended = True
    node_architecture: Name | None = Field(
        default=None,
        description="The compute nodes' processor, such as `aarch64`. If the login node's "
        "differs, jobs need a container or a `venv_path`.",
    )


class ClusterConfig(_SchedulerSections):
    """Schema version 2. A version 1 file is converted to this layout first."""

    schema_version: Annotated[int, Field(ge=1, le=2)] = Field(
        default=1, description="Write `2`. Version 1 keeps the next four keys under `launcher:`."
    )
    llmb_install: Location = Field(
        description="The folder for runs, code and caches. The compute nodes must see it."
    )
    llmb_repo: Location | None = Field(
        default=None,
        description="A folder with more recipes. One with a bundled workload's key replaces that "
        "workload.",
    )
    gpu_type: Name = Field(
        description="The GPU, such as `h100`, or `cpu` to run ranks on processors."
    )
    cluster_name: str | None = Field(
        default=None, description="The cluster's name in records. Default: Slurm's name for it."
    )
    scheduler: Annotated[_SchedulerName, Lower] = Field(
        default="slurm", description="`slurm`, `local` or `kubeflow`."
    )
    gpus_per_node: Count | None = Field(
        default=None,
        description="The GPUs in a node, or its ranks for `cpu`. Default: `$GPUS_PER_NODE`, then "
        "`slurm.gpu_gres`, then the GPU's usual node.",
    )
    nvl_domain: Count | None = Field(
        default=None,
        description="For GB200 and GB300, the GPUs in one NVLink domain. Default: a rack of 18 "
        "nodes.",
    )
    nvl_block_sizes: Annotated[list[Count], Listed] | None = Field(
        default=None,
        description="For GB200 and GB300, the sizes of Slurm's blocks in nodes, such as `[9, "
        "144]`.",
    )
    gpu_vendor: Annotated[Literal["nvidia", "amd"], Lower] | None = Field(
        default=None, description="`nvidia` or `amd`, for a GPU that llmb-run does not know."
    )
    device_memory_gb: Positive | None = Field(
        default=None,
        description="The memory of an unknown GPU or a variant, in 10⁹ bytes: 42 for the 40 GB "
        "A100.",
    )
    peak_tflops: dict[Name, Positive] = Field(
        default={},
        description="An unknown GPU's dense peak by dtype, such as `{bf16: 70}`. It runs fp8 only"
        " with an `fp8` peak.",
    )
    master_addr: Annotated[str, Field(pattern=r"^([\w.:-]|\{host\})+$")] = Field(
        default="{host}",
        description="The rendezvous address. `{host}` is the first node's name, as in "
        '`"{host}-ib"`.',
    )
    mpi_launcher: Annotated[Literal["srun", "mpirun"], Lower] = Field(
        default="srun", description="`srun` (with PMIx) or `mpirun`."
    )
    profiler: Annotated[Literal["torch", "nsys"], Lower] = Field(
        default="torch", description="What `submit -p` uses: `torch` or `nsys`."
    )
    install: InstallSection = Field(
        default_factory=InstallSection, description="Facts about the compute nodes."
    )
    environment: Environment = Field(default={}, description="Variables for every job.")
    secrets: Annotated[list[Annotated[str, _SECRET_NAME]], Listed] = Field(
        default=[],
        description="More variables to treat as secret. Each user's shell may give their values.",
    )
    slurm: dict[str, Any] = Field(
        default={}, description="The account, the partitions and other sbatch options."
    )
    resources: Resources = Field(
        default_factory=Resources, description="What each job asks of the scheduler."
    )
    container: Container | None = Field(default=None, description="The image that jobs run in.")
    workloads: Workloads = Field(
        default_factory=Workloads, description="Which workloads are installed, and their settings."
    )
    acceptance: AcceptanceSettings = Field(
        default_factory=AcceptanceSettings,
        description="The contract and the limits that `accept` judges by.",
    )

    @property
    def hardware(self) -> Hardware:
        usual = hardware_of(self.gpu_type, self.gpu_vendor, self.device_memory_gb, self.peak_tflops)
        if usual.nvlink_nodes == 1 or not (self.nvl_domain or self.nvl_block_sizes):
            return usual
        in_domain = usual.nvlink_nodes
        if self.nvl_domain and (per_node := self.gpus_per_node or usual.per_node):
            in_domain = max(self.nvl_domain // per_node, 1)
        # A larger domain than a rack counts only if Slurm's blocks are known to be larger too.
        most = min(in_domain, *(self.nvl_block_sizes or [usual.nvlink_nodes]))
        return replace(usual, nvlink_nodes=most)

    @property
    def traits(self) -> SchedulerTraits:
        return ALL_SCHEDULERS[self.scheduler]

    @property
    def has_storage(self) -> bool:
        """Whether the files that a job writes outlast it."""
        return self.traits.shared_filesystem or self.section(self.scheduler).has_volume()

    @property
    def storage_root(self) -> str | None:
        """Where jobs find the file system that holds their runs, if they have one."""
        return (self.traits.volume_path or str(self.llmb_install)) if self.has_storage else None

    @property
    def unseen_root(self) -> str | None:
        """The folder that jobs can read but this machine cannot, if there is one."""
        volume = self.traits.volume_path
        return volume if volume and not Path(volume).exists() else None

    def section(self, scheduler: str) -> SchedulerSettings:
        """Return a scheduler's own section, or its defaults if the file has none."""
        if scheduler not in WITH_SETTINGS:
            return SchedulerSettings()
        return getattr(self, scheduler) or settings_class(scheduler)()


@dataclass(frozen=True)
class Cluster:
    """A cluster_config.yaml that has been read and validated."""

    path: Path
    config: ClusterConfig
    slurm: SlurmSettings
    # The resources that the `slurm` section sets, overridden by the `resources` section.
    resources: dict[str, object]

    def workload(self, key: str) -> WorkloadSettings:
        return self.config.workloads.config.get(key) or WorkloadSettings()

    def container(self, key: str) -> Container | None:
        return self.workload(key).container or self.config.container

    def pod_image(self, key: str) -> str | None:
        """Return the image that the config names for the workload's pods, if any."""
        if container := self.workload(key).container:
            return container.image
        return self.config.section(self.config.scheduler).job_image()


def find_config() -> Path:
    """Look for the config in the current directory, then in $LLMB_INSTALL."""
    folders = [Path.cwd()]
    if install := os.environ.get("LLMB_INSTALL"):
        folders.append(user_path(install).absolute())
    for folder in folders:
        if (folder / CONFIG_FILE).exists():
            return folder / CONFIG_FILE
    raise UserError(
        f"{CONFIG_FILE} not found in {' or '.join(map(str, folders))}. Change to your install "
        "directory, set LLMB_INSTALL to it, or run `llmb-install` to make one."
    )


def read_cluster(path: Path, warn: Warn) -> Cluster:
    """Read a config of either schema version. Harmless unknown keys go to `warn`."""
    written = read_yaml(path)
    data = _flattened(written, path)
    if problems := list(near_misses(data, path)):
        raise UserError(*problems)
    config = validate(ClusterConfig, data, path, warn)
    slurm = read_slurm(data.get("slurm") or Section(), path, warn)
    # A version 1 file may omit the section, and then uses the default partition.
    needs_partition = "slurm" in data or config.schema_version == 2
    if config.scheduler == "slurm" and needs_partition and "SBATCH_PARTITION" not in slurm.gpu:
        raise UserError(
            f"{path}:{data.lines.get('slurm', 1)}: slurm names no GPU partition. "
            "Add `gpu_partition: NAME` under `slurm:`, or set `scheduler: local`."
        )
    resources = validate(Resources, slurm.resources, path).given() | config.resources.given()
    return Cluster(path, _relocated(config, path, warn), slurm, resources)


def _relocated(config: ClusterConfig, path: Path, warn: Warn) -> ClusterConfig:
    """Point a copied or moved install at its new folder, so that it leaves the old one alone."""
    folder = path.parent
    if folder == config.llmb_install or not (folder / "workloads").is_dir():
        return config

    if not _has_runs_from(folder, config.llmb_install):
        return config
    warn(
        f"{folder} has been copied or moved from {config.llmb_install}, and is used instead. "
        f"Set llmb_install to {folder} in {path}."
    )
    return config.model_copy(update={"llmb_install": folder})


def _flattened(data: Section, path: Path) -> Section:
    """Convert a version 1 file, which has the top-level keys under `launcher`, to version 2."""
    version = data.get("schema_version") or "1"
    flat = [key for key in LAUNCHER_KEYS if key in data]
    if version not in ("1", "2"):
        raise UserError(f"{path}:{data.lines['schema_version']}: schema_version must be 1 or 2.")
    if "launcher" in data and (flat or version == "2"):
        conflicting = flat[0] if flat else "schema_version: 2"
        raise UserError(
            f"{path}:{data.lines['launcher']}: `launcher` belongs to schema version 1 and "
            f"`{conflicting}` to version 2. Use one of the two."
        )
    if version == "2":
        return data
    if flat:
        raise UserError(
            f"{path}:{data.lines[flat[0]]}: `{flat[0]}` at the top level needs `schema_version: 2`."
            " Add that line, or move the key under `launcher:`."
        )
    if not isinstance(data.get("launcher"), Section):
        raise UserError(
            f"{path}:{data.lines.get('launcher', 1)}: llmb_install and gpu_type are missing. "
            "Put them under `launcher:`, or at the top level with `schema_version: 2`."
        )
    flattened = Section(data.lines["launcher"])
    for key, line, value in (*data.entries, *data["launcher"].entries):
        if key in flattened:
            raise UserError(
                f"{path}:{line}: '{key}' is also on line {flattened.lines[key]}. Keep one."
            )
        if key == "node_architecture":
            flattened.put("install", line, {key: value})
        elif key != "launcher":
            flattened.put(key, line, value)
    return flattened


def _has_runs_from(folder: Path, install: Path) -> bool:
    """Whether the runs in `folder` were created in `install`, and that is a different folder."""
    # Imported here, since they are slow to import and rarely needed.
    from llmb_run.runs.record import RECORD_FILE
    from llmb_run.runs.run import Run

    if install.exists() and (install / "workloads").resolve() == (folder / "workloads").resolve():
        return False
    for path in folder.glob(f"workloads/*/experiments/*/*/{RECORD_FILE}"):
        with contextlib.suppress(UserError, OSError):
            if Run.load(path.parent).made_in == install:
                return True
    return False
