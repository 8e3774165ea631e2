"""The Cluster Toolkit blueprint: the network, storage, image and Slurm nodes to deploy."""

import json
import re
from datetime import date
from pathlib import Path

from llmb_run.contract.files import Json
from llmb_run.site.gcp.request import Partition, Request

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
    "stackdriver",
    "storage",
)


def blueprint(request: Request, wheel: str) -> Json:
    """The blueprint as data. `wheel` is the name of the file beside it that the image installs."""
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
        "setup": _setup(wheel),
        "packer": [
            _module("image", "modules/packer/custom-image", image, "network", "image_script")
            | {"kind": "packer"}
        ],
        "cluster": _cluster(request),
    }
    return {
        "blueprint_name": "llmb-slurm",
        "vars": {
            "project_id": request.project,
            "deployment_name": request.name,
            "region": request.region,
            "zone": request.zones[0],
            "zone_list": request.zones,
            "image_family": f"{request.name}-slurm",
            "disk_size_gb": 200,
        },
        "deployment_groups": [
            {"group": name, "modules": modules} for name, modules in groups.items()
        ],
    }


def escaped(text: str) -> str:
    """Escape each `$(`, which opens an expression in any string of a blueprint."""
    return re.sub(r"(\\*)\$\(", lambda found: found[1] * 2 + r"\$(", text)


def _setup(wheel: str) -> list[Json]:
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
    home = {"local_mounts": ["/home"], "disk_size": 2560, "create_snapshot_before_destroy": True}
    dashboard = "modules/monitoring/dashboard"
    return [
        _module("hpc_dashboard", dashboard, {"title": "HPC"}),
        _module(
            "gpu_dashboard",
            dashboard,
            {"title": "GPU", "base_dashboard": "Empty", "widgets": widgets},
        ),
        _module("network", "modules/network/vpc", {"enable_iap_ssh_ingress": True}),
        _module("home", "community/modules/file-system/nfs-server", home, "network"),
        # In the image, the agent reaches the compute nodes too, and they have the GPUs.
        _module(
            "image_script",
            "modules/scripts/startup-script",
            {"install_cloud_ops_agent": True, "runners": runners},
        ),
    ]


def _cluster(request: Request) -> list[Json]:
    modules = []
    for partition in request.partitions:
        kind = partition.kind
        is_default = partition is request.partitions[0]
        settings = {"partition_name": kind, "is_default": is_default, "exclusive": False}
        modules += [
            _module(
                f"{kind}_nodes",
                f"community/modules/compute/{_SLURM}-nodeset",
                _nodeset(partition),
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
        "enable_login_public_ips": False,
        "instance_image": _IMAGE,
    }
    controller = {
        "enable_controller_public_ips": False,
        "enable_slurm_auth": True,
        "instance_image": _IMAGE,
    }
    used = [
        "network",
        *(f"{partition.kind}_partition" for partition in request.partitions),
        "login",
        "home",
        "data_bucket",
    ]
    return [
        *modules,
        _module("login", f"community/modules/scheduler/{_SLURM}-login", login, "network"),
        _module(
            "controller", f"community/modules/scheduler/{_SLURM}-controller", controller, *used
        ),
    ]


def _nodeset(partition: Partition) -> Json:
    # The newest machines boot from Hyperdisk only, and none with an L4 or better from pd-standard.
    needs_hyperdisk = partition.machine_type.startswith(("a3-ultra", "c4", "n4", "m4"))
    settings: Json = {
        "machine_type": partition.machine_type,
        "node_count_dynamic_max": partition.nodes,
        "zones": "$(vars.zone_list)",
        "disk_type": "hyperdisk-balanced" if needs_hyperdisk else "pd-balanced",
        "bandwidth_tier": "gvnic_enabled",
        "enable_public_ips": False,
        "enable_placement": False,
        "on_host_maintenance": "TERMINATE",
        "advanced_machine_features": {"threads_per_core": 1},
        "instance_image": _IMAGE,
    }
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
