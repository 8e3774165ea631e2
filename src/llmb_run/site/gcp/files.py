"""The folder that `cluster gcp` writes, with its README and a wheel of this llmb-run."""

import importlib.metadata
import re
import shlex
import stat
from pathlib import Path
from typing import Any
from zipfile import ZipInfo

from wheel.wheelfile import WheelFile  # type: ignore[import-untyped]

import llmb_run
from llmb_run.config.cluster.model import CONFIG_FILE
from llmb_run.config.workload.recipe import BUNDLED
from llmb_run.contract.errors import UserError
from llmb_run.schedulers.scripts.quoting import yaml_text
from llmb_run.site.examples import EXAMPLES
from llmb_run.site.gcp.blueprint import (
    BLUEPRINT_FILE,
    BOOT_DISK_GB,
    DATA_GROUP,
    blueprint,
    node_disk_type,
)
from llmb_run.site.gcp.request import GcpPartition, GcpRequest

WHEEL_NAME = f"llmb_run-{llmb_run.__version__}-py3-none-any.whl"
# The image builder and the controller create machines. All machines write logs and use buckets.
_ROLES = (
    "compute.instanceAdmin.v1",
    "iam.serviceAccountUser",
    "logging.logWriter",
    "monitoring.metricWriter",
    "storage.objectViewer",
    "storage.objectCreator",
)
_CONTROLLER_STATE_GB = 50


def write_files(request: GcpRequest, folder: Path, force: bool) -> str:
    """Write the blueprint, the configs, a README and the wheel, and return what to do next.

    Without `force`, nothing is written if that would replace a text file that differs.
    """
    first, *others = request.partitions
    texts = {
        BLUEPRINT_FILE: yaml_text(blueprint(request, WHEEL_NAME)),
        CONFIG_FILE: _config(request, first),
        **{f"cluster_config.{other.kind}.yaml": _config(request, other) for other in others},
        "README.md": instructions(request),
    }
    for name, text in texts.items():
        if not force and (folder / name).exists() and (folder / name).read_bytes() != text.encode():
            raise UserError(
                f"{folder / name} exists with other content. Use another --output, or --force."
            )
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).touch(0o600 if name.startswith("cluster_config") else 0o666)
        (folder / name).write_text(text)
    write_wheel(folder)
    return (
        f"Wrote {', '.join(texts)} and {WHEEL_NAME}. Next: cd "
        f"{shlex.quote(str(folder))}\n\n{texts['README.md']}"
    )


def _config(request: GcpRequest, partition: GcpPartition) -> str:
    config: dict[str, object] = {
        "schema_version": 2,
        "llmb_install": "~/llmb",
        "cluster_name": request.name,
        "scheduler": "slurm",
        "gpu_type": partition.kind,
        "gpus_per_node": partition.gpus_per_node or 1,
    }
    # These have the 40 GB A100.
    if re.match("a2-(high|mega)", partition.machine_type):
        config["device_memory_gb"] = 42
    config |= {
        "mpi_launcher": "mpirun",
        "slurm": {
            "gpu_partition": partition.kind,
            "cpu_partition": "cpu",
            "gpu_request": "gres" if partition.gpus_per_node else "none",
        },
    }
    return f"# For the {partition.machine_type} nodes.\n{yaml_text(config)}"


class _UndatedWheel(WheelFile):  # type: ignore[misc]
    """Uses zip's default date for every file, even RECORD, so that the wheel is reproducible."""

    def writestr(self, name: Any, data: Any, compress_type: int | None = None) -> None:
        entry = ZipInfo(name)
        entry.external_attr = (stat.S_IFREG | 0o644) << 16
        super().writestr(entry, data, self.compression)


def write_wheel(folder: Path) -> None:
    """Write the package, with its workloads and examples, into `folder`, as WHEEL_NAME."""
    roots = {
        "llmb_run": Path(llmb_run.__file__).parent,
        "llmb_run/workloads": BUNDLED,
        "llmb_run/examples": EXAMPLES,
    }
    # Keyed by name to avoid duplicates: an installed package already contains the other two.
    sources = {
        f"{prefix}/{path.relative_to(root)}": path
        for prefix, root in roots.items()
        for path in root.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    distribution = importlib.metadata.distribution("llmb-run")
    with _UndatedWheel(folder / WHEEL_NAME, "w") as wheel:
        for name, path in sorted(sources.items()):
            wheel.writestr(name, path.read_bytes())
        for name in ("METADATA", "WHEEL", "entry_points.txt"):
            wheel.writestr(f"{wheel.dist_info_path}/{name}", distribution.read_text(name))


def instructions(request: GcpRequest) -> str:
    """Return the README's text."""
    project = request.project
    where = f"--project {project} --zone {request.zones[0]} --tunnel-through-iap"
    partitions = "\n".join(map(_quota_line, request.partitions))
    return f"""\
# The {request.name} cluster

Prepare the project once, as its owner. It needs a billing account. Enable the APIs that gcluster's
own checks need; the blueprint enables the rest. Then grant roles to the default service account,
which the machines run as. In a new organisation it may have none.

    gcloud auth application-default login
    gcloud services enable --project {project} \\
        compute.googleapis.com serviceusage.googleapis.com cloudresourcemanager.googleapis.com
    number=$(gcloud projects describe {project} --format 'value(projectNumber)')
    for role in {" ".join(_ROLES[:3])} \\
        {" ".join(_ROLES[3:])}; do
        gcloud projects add-iam-policy-binding {project} --role "roles/$role" --condition None \\
            --member "serviceAccount:$number-compute@developer.gserviceaccount.com"
    done

Check the quotas of {request.region}, and the global GPUS_ALL_REGIONS quota. A new project may have
no GPU quota. The cluster then deploys, but its jobs never get nodes.

    gcloud compute regions describe {request.region} --project {project} --format 'yaml(quotas)'

- Always on: 8 N2 and 2 N2D CPUs, and {_always_on_ssd_gb(request)} GB of SSD_TOTAL_GB. \
/home is {request.home.size_gb} GB of {request.home.type}.
{partitions}

Deploy the cluster with Cluster Toolkit v1.95 or later. No machine has a public address.

    gcluster deploy blueprint.yaml

Copy the config to the login node, and log in. The other configs are for the other partitions.

    login=$(gcloud compute instances list --project {project} --format 'value(name)' \\
        --filter 'labels.ghpc_deployment={request.name} AND labels.slurm_instance_role=login')
    gcloud compute ssh "$login" {where} --command 'mkdir -p llmb'
    gcloud compute scp {CONFIG_FILE} "$login":llmb/ {where}
    gcloud compute ssh "$login" {where}
    cd llmb && llmb-run doctor

Before you destroy the cluster, save the results. On the login node, run:

    llmb-run archive --output results.tar.zst
    gcloud storage cp results.tar.zst "gs://$(findmnt -n -o SOURCE /data_bucket)/"

Destroy everything except the bucket. The image and a snapshot of the home disk are kept too.

    gcluster destroy {request.name} --skip {DATA_GROUP}
"""


def _always_on_ssd_gb(request: GcpRequest) -> int:
    """Return the SSD quota used by /home, the login node and the controller. pd-balanced counts."""
    home_gb = 0 if request.home.type == "pd-standard" else request.home.size_gb
    return home_gb + BOOT_DISK_GB + _CONTROLLER_STATE_GB


def _quota_line(partition: GcpPartition) -> str:
    gpus = partition.nodes * partition.gpus_per_node
    with_gpus = f"{gpus} GPUs and " if gpus else ""
    return (
        f"- Partition {partition.kind}, {partition.capacity.model}: up to {partition.nodes} "
        f"{partition.machine_type}, with {with_gpus}{partition.nodes * BOOT_DISK_GB} GB of "
        f"{node_disk_type(partition)}."
    )
