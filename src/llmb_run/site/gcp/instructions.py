"""The README next to the blueprint: how to prepare the project, deploy and destroy."""

from llmb_run.config.cluster.model import CONFIG_FILE
from llmb_run.site.gcp.blueprint import BOOT_DISK_GB, DATA_GROUP, node_disk_type
from llmb_run.site.gcp.request import GcpPartition, GcpRequest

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
