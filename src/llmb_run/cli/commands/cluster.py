"""`llmb-run cluster`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from llmb_run.cli.app import new_app
from llmb_run.cli.terminal.output import print_out
from llmb_run.contract.paths import user_path
from llmb_run.site.gcp.blueprint import BLUEPRINT_FILE
from llmb_run.site.gcp.files import write_files
from llmb_run.site.gcp.home_disk import HomeDisk, parse_home_disk
from llmb_run.site.gcp.request import parse_request

app = new_app("Generate the files to deploy a cluster in a cloud.")


@app.command()
def gcp(
    project: Annotated[
        str, Option("--project", metavar="ID", help="Use this Google Cloud project.")
    ],
    bucket: Annotated[
        str, Option("--bucket", metavar="PREFIX", help="Start the data bucket's name with this.")
    ],
    output: Annotated[
        Path, Option("-o", "--output", metavar="DIR", help="Write the files into DIR.")
    ],
    name: Annotated[str, Option("--name", metavar="NAME", help="Name the deployment.")] = "llmb",
    region: Annotated[
        str | None,
        Option(
            "--region",
            metavar="REGION",
            help="Use this region. Default: from --zones, or us-central1.",
        ),
    ] = None,
    zones: Annotated[
        str | None,
        Option(
            "--zones",
            metavar="ZONES",
            help="Use these comma-separated zones. Default: three in the region.",
        ),
    ] = None,
    gpus: Annotated[
        str,
        Option(
            "--gpus", metavar="KINDS", help="Make a partition for each: t4, l4, a100, h100 or h200."
        ),
    ] = "t4,l4",
    machine_types: Annotated[
        list[str] | None,
        Option(
            "--machine-type",
            metavar="TYPE",
            help="Use this machine type, such as a2-highgpu-4g, for its GPU's partition.",
        ),
    ] = None,
    nodes: Annotated[
        list[str] | None,
        Option(
            "--nodes", metavar="[KIND=]N", help="Allow up to N nodes in a partition. Default: 2."
        ),
    ] = None,
    spot: Annotated[
        bool, Option("--spot", help="Use Spot VMs for GPUs: cheaper, but preemptible.")
    ] = False,
    flex_start: Annotated[
        bool, Option("--flex-start", help="Queue for the GPUs, and keep them for up to a week.")
    ] = False,
    reservations: Annotated[
        list[str] | None,
        Option(
            "--reservation",
            metavar="[KIND=]NAME",
            help="Take a partition's nodes from this reservation.",
        ),
    ] = None,
    home_gb: Annotated[
        int | None,
        Option(
            "--home-gb", metavar="GB", help=f"Set the size of /home. Default: {HomeDisk.size_gb}."
        ),
    ] = None,
    home_disk_type: Annotated[
        str | None,
        Option(
            "--home-disk-type",
            metavar="TYPE",
            help=f"Put /home on pd-standard, pd-balanced or pd-ssd. Default: {HomeDisk.type}.",
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Overwrite existing files that differ.")] = False,
) -> None:
    """Write a Cluster Toolkit blueprint and cluster_config.yaml for Slurm on Google Cloud."""
    folder = user_path(output).absolute()
    request = parse_request(
        project,
        bucket,
        name,
        region,
        zones,
        gpus,
        machine_types or [],
        nodes or [],
        spot=spot,
        flex_start=flex_start,
        reservations=reservations or [],
        home=parse_home_disk(home_gb, home_disk_type, folder / BLUEPRINT_FILE),
    )
    print_out(write_files(request, folder, force))
