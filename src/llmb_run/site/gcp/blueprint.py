"""The Cluster Toolkit blueprint: the network, storage, image and Slurm nodes to deploy."""

import json
import re
from datetime import date
from pathlib import Path

from llmb_run.contract.files import Json
from llmb_run.site.gcp import home_disk
from llmb_run.site.gcp.capacity import FLEX_START, RESERVED, SPOT
from llmb_run.site.gcp.request import GcpPartition, GcpRequest

BLUEPRINT_FILE = "blueprint.yaml"
BOOT_DISK_GB = 200
DATA_GROUP = "data"
BUCKET_MOUNT = "/data_bucket"
_SLURM = "schedmd-slurm-gcp-v6"
_IMAGE = {"family": "$(vars.image_family)", "project": "$(vars.project_id)"}
_APIS = (
    "cloudresourcemanager",
    "compute",
    "iam",
    "iap",
    "logging",
    "monitoring",
    "oslogin",
    "serviceusage",
    "stackdriver",
    "storage",
)


def blueprint(request: GcpRequest, wheel: str) -> Json:
    """Return the blueprint. `wheel` names the file next to it that is installed in the image."""
    services = {"gcp_service_list": [f"{api}.googleapis.com" for api in _APIS]}
    bucket = {
        "name_prefix": request.bucket,
        "random_suffix": True,
        "force_destroy": False,
        "local_mount": BUCKET_MOUNT,
        "mount_options": "defaults,_netdev,implicit_dirs,allow_other,dir_mode=0755,file_mode=0644",
    }
    image = {
        "source_image_project_id": ["schedmd-slurm-public"],
        "source_image_family": "slurm-gcp-6-12-ubuntu-2204-lts-nvidia-570",
        "image_family": "$(vars.image_family)",
        "disk_size": "$(vars.disk_size_gb)",
        "machine_type": "n2-standard-8",
        "omit_external_ip": True,
        "state_timeout": "40m",
    }
    groups = {
        "apis": [_module("apis", "community/modules/project/service-enablement", services)],
        # A group of its own, so that teardown can leave it out.
        DATA_GROUP: [_module("data_bucket", "modules/file-system/cloud-storage-bucket", bucket)],
        "setup": _setup(wheel, request.home),
        "packer": [
            _module("image", "modules/packer/custom-image", image, "network", "image_script")
            | {"kind": "packer"}
        ],
        "cluster": _cluster(request),
    }
    return {
        "blueprint_name": "llmb-slurm",
        # This validator runs first, so it would fail on the APIs that the first group enables.
        "validators": [{"validator": "test_apis_enabled", "skip": True}],
        "vars": _variables(request),
        "deployment_groups": [
            {"group": name, "modules": modules} for name, modules in groups.items()
        ],
    }


def escaped(text: str) -> str:
    """Escape each `$(`, which opens an expression in any string of a blueprint."""
    return re.sub(r"(\\*)\$\(", lambda found: found[1] * 2 + r"\$(", text)


def node_disk_type(partition: GcpPartition) -> str:
    """Return the type of the nodes' boot disks."""
    # The newest machines need Hyperdisk, and those with an L4 or better cannot use pd-standard.
    needs_hyperdisk = partition.machine_type.startswith(("a3-ultra", "c4", "n4", "m4"))
    return "hyperdisk-balanced" if needs_hyperdisk else "pd-balanced"


def _variables(request: GcpRequest) -> Json:
    variables: Json = {
        "project_id": request.project,
        "deployment_name": request.name,
        "region": request.region,
        "zone": request.zones[0],
        "image_family": f"{request.name}-slurm",
        "disk_size_gb": BOOT_DISK_GB,
    }
    if len(request.zones) > 1:
        variables["zone_list"] = request.zones
    # gcluster looks up each `*_reservation` variable before it builds anything.
    for partition in request.partitions:
        if partition.capacity.reservation:
            variables[f"{partition.kind}_reservation"] = partition.capacity.reservation
    return variables


def _setup(wheel: str, disk: home_disk.HomeDisk) -> list[Json]:
    script = Path(__file__).with_name("install-llmb-run.sh").read_text()
    runners = [
        {
            "type": "data",
            "source": f'$(ghpc_stage("{wheel}"))',
            "destination": f"/opt/llmb-run/{wheel}",
        },
        {
            "type": "shell",
            "destination": "install-llmb-run.sh",
            "content": escaped(script),
            "args": f"/opt/llmb-run/{wheel} {date.today()}",
        },
    ]
    memory = 'metric.type="agent.googleapis.com/gpu/memory/bytes_used" resource.type="gce_instance"'
    busy = 'metric.type="agent.googleapis.com/gpu/utilization" resource.type="gce_instance"'
    widgets = [_chart("GPU memory in use", memory), _chart("GPU utilisation", busy)]
    home = {
        "local_mounts": ["/home"],
        "disk_size": disk.size_gb,
        "type": disk.type,
        "create_snapshot_before_destroy": True,
    }
    dashboard = "modules/monitoring/dashboard"
    return [
        _module("hpc_dashboard", dashboard, {"title": "HPC"}),
        _module(
            "gpu_dashboard",
            dashboard,
            {"title": "GPU", "base_dashboard": "Empty", "widgets": widgets},
        ),
        _module("network", "modules/network/vpc", {"enable_iap_ssh_ingress": True}),
        _module(home_disk.MODULE_ID, "community/modules/file-system/nfs-server", home, "network"),
        # Installed in the image, the agent also runs on the compute nodes, which have the GPUs.
        _module(
            "image_script",
            "modules/scripts/startup-script",
            {"install_cloud_ops_agent": True, "runners": runners},
        ),
    ]


def _cluster(request: GcpRequest) -> list[Json]:
    modules = []
    for partition in request.partitions:
        kind = partition.kind
        is_default = partition is request.partitions[0]
        settings = {"partition_name": kind, "is_default": is_default, "exclusive": False}
        if partition.machine_type.startswith("a3-"):
            # After the default five minutes, Slurm would give up on a node that is still booting.
            settings["resume_timeout"] = 1200
        modules += [
            _module(
                f"{kind}_nodes",
                f"community/modules/compute/{_SLURM}-nodeset",
                _nodeset(partition, request.zones),
                "network",
            ),
            _module(
                f"{kind}_partition",
                f"community/modules/compute/{_SLURM}-partition",
                settings,
                f"{kind}_nodes",
            ),
        ]
    login = {
        "machine_type": "n2-standard-4",
        "disk_type": "pd-balanced",
        "enable_login_public_ips": False,
        "instance_image": _IMAGE,
    }
    controller = {
        # The defaults, a C2 with an SSD, would use a new project's smallest quotas.
        "machine_type": "n2-standard-4",
        "disk_type": "pd-standard",
        "enable_controller_public_ips": False,
        "enable_slurm_auth": True,
        "instance_image": _IMAGE,
    }
    used = [
        "network",
        *(f"{partition.kind}_partition" for partition in request.partitions),
        "login",
        home_disk.MODULE_ID,
        "data_bucket",
    ]
    return [
        *modules,
        _module("login", f"community/modules/scheduler/{_SLURM}-login", login, "network"),
        _module(
            "controller", f"community/modules/scheduler/{_SLURM}-controller", controller, *used
        ),
    ]


def _nodeset(partition: GcpPartition, zones: list[str]) -> Json:
    settings: Json = {
        "machine_type": partition.machine_type,
        "node_count_dynamic_max": partition.nodes,
        "disk_type": node_disk_type(partition),
        "bandwidth_tier": "gvnic_enabled",
        "enable_public_ips": False,
        "enable_placement": False,
        "on_host_maintenance": "TERMINATE",
        "advanced_machine_features": {"threads_per_core": 1},
        "instance_image": _IMAGE,
    }
    # The Toolkit rejects `zones` with a reservation or Flex-start, even if it lists only one zone.
    if len(zones) > 1:
        settings["zones"] = "$(vars.zone_list)"
    if partition.capacity.model == SPOT:
        settings["enable_spot_vm"] = True
    elif partition.capacity.model == FLEX_START:
        settings["dws_flex"] = {"enabled": True}
    elif partition.capacity.model == RESERVED:
        settings["reservation_name"] = f"$(vars.{partition.kind}_reservation)"
    # Every other GPU comes with its machine type.
    if partition.kind == "t4":
        attached = {"type": "nvidia-tesla-t4", "count": partition.gpus_per_node}
        settings["guest_accelerator"] = [attached]
    return settings


def _chart(title: str, series: str) -> str:
    query = {
        "timeSeriesFilter": {"filter": series, "aggregation": {"perSeriesAligner": "ALIGN_MEAN"}}
    }
    line = {"timeSeriesQuery": query, "plotType": "LINE", "minAlignmentPeriod": "60s"}
    return json.dumps({"title": title, "xyChart": {"dataSets": [line]}}, indent=2) + "\n"


def _module(name: str, source: str, settings: Json, *used: str) -> Json:
    module: Json = {"id": name, "source": source}
    if used:
        module["use"] = list(used)
    module["settings"] = settings
    return module
