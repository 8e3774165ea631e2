"""The folder that `cluster gcp` writes."""

import base64
import hashlib
import importlib.metadata
import io
import re
import shlex
import zipfile
from pathlib import Path

import llmb_run
from llmb_run.config.cluster import CONFIG_FILE
from llmb_run.config.recipe import BUNDLED
from llmb_run.contract.errors import UserError
from llmb_run.launch.yaml_text import yaml_text
from llmb_run.site.gcp.blueprint import DATA_GROUP, blueprint
from llmb_run.site.gcp.request import Partition, Request


def write_files(request: Request, folder: Path, force: bool) -> str:
    """Gives the instructions, which are also in the folder."""
    wheel = f"llmb_run-{llmb_run.__version__}-py3-none-any.whl"
    first, *others = request.partitions
    texts = {
        "blueprint.yaml": yaml_text(blueprint(request, wheel)),
        CONFIG_FILE: _config(request, first),
        **{f"cluster_config.{each.kind}.yaml": _config(request, each) for each in others},
        "README.md": _instructions(request),
    }
    for name, text in texts.items():
        if not force and (folder / name).exists() and (folder / name).read_bytes() != text.encode():
            raise UserError(
                f"{folder / name} exists and differs. Use another --output, or --force."
            )
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).touch(0o600 if name.startswith("cluster_config") else 0o666)
        (folder / name).write_text(text)
    (folder / wheel).write_bytes(_own_wheel())
    return (
        f"Wrote {', '.join(texts)} and {wheel}. Next: cd "
        f"{shlex.quote(str(folder))}\n\n{texts['README.md']}"
    )


def _config(request: Request, partition: Partition) -> str:
    config = {
        "schema_version": 2,
        "llmb_install": "~/llmb",
        "cluster_name": request.name,
        "scheduler": "slurm",
        "gpu_type": partition.kind,
        "gpus_per_node": partition.gpus_per_node or 1,
        **({"device_memory_gb": 40} if re.match("a2-(high|mega)", partition.machine_type) else {}),
        "mpi_launcher": "mpirun",
        "slurm": {
            "gpu_partition": partition.kind,
            "cpu_partition": "cpu",
            "gpu_request": "gres" if partition.gpus_per_node else "none",
        },
    }
    return f"# For the {partition.machine_type} nodes.\n{yaml_text(config)}"


def _instructions(request: Request) -> str:
    where = f"--project {request.project} --zone {request.zones[0]} --tunnel-through-iap"
    return f"""\
# The {request.name} cluster

Deploy it with Cluster Toolkit v1.95 or later. No machine has a public address.

    gcluster deploy blueprint.yaml

Copy the config to the login node, and log in. The other configs are for the other partitions.

    login=$(gcloud compute instances list --project {request.project} --format 'value(name)' \\
        --filter 'labels.ghpc_deployment={request.name} AND labels.slurm_instance_role=login')
    gcloud compute ssh "$login" {where} --command 'mkdir -p llmb'
    gcloud compute scp {CONFIG_FILE} "$login":llmb/ {where}
    gcloud compute ssh "$login" {where}
    cd llmb && llmb-run doctor

Before teardown, keep the results, from the login node:

    llmb-run archive --output results.tar.zst
    gcloud storage cp results.tar.zst "gs://$(findmnt -n -o SOURCE /data_bucket)/"

Destroy all but the bucket. The home disk leaves a snapshot, and the image stays.

    gcluster destroy {request.name} --skip {DATA_GROUP}
"""


def _own_wheel() -> bytes:
    """This very llmb-run, since it is on no package index."""
    own, info = (
        importlib.metadata.distribution("llmb-run"),
        f"llmb_run-{llmb_run.__version__}.dist-info",
    )
    files = {
        f"{name}/{path.relative_to(root)}": path.read_bytes()
        for name, root in (
            ("llmb_run", Path(llmb_run.__file__).parent),
            ("llmb_run/workloads", BUNDLED),
        )
        for path in sorted(root.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    files |= {
        f"{info}/{n}": str(own.read_text(n)).encode()
        for n in ("METADATA", "WHEEL", "entry_points.txt")
    }
    digests = {
        name: base64.urlsafe_b64encode(hashlib.sha256(data).digest())
        for name, data in files.items()
    }
    record = [
        f"{name},sha256={digests[name].decode().rstrip('=')},{len(data)}"
        for name, data in files.items()
    ]
    files[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,\n"]).encode()
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return content.getvalue()
