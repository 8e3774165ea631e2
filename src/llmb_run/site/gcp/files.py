"""The folder that `cluster gcp` writes."""

import re
import shlex
from pathlib import Path

from llmb_run.config.cluster.model import CONFIG_FILE
from llmb_run.contract.errors import UserError
from llmb_run.schedulers.scripts.yaml_text import yaml_text
from llmb_run.site.gcp.blueprint import BLUEPRINT_FILE, blueprint
from llmb_run.site.gcp.instructions import instructions
from llmb_run.site.gcp.request import GcpPartition, GcpRequest
from llmb_run.site.gcp.staged_wheel import WHEEL_NAME, write_wheel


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
