"""JSON Schemas for editors. `python -m llmb_run.config.schemas FOLDER` writes them."""

import json
import sys
from pathlib import Path
from typing import Any

from llmb_run.config.cluster import LAUNCHER_KEYS, ClusterConfig
from llmb_run.config.jobfile import JobSection, Task
from llmb_run.config.recipe import Metadata
from llmb_run.config.slurm import GPU_REQUESTS
from llmb_run.contract.files import Json

_SCALAR = {"type": ["string", "number", "boolean", "null"]}


def schemas() -> dict[str, Json]:
    config = ClusterConfig.model_json_schema()
    named = ("account", "gpu_partition", "gpu_gres", "cpu_partition", "cpu_gres")
    slurm = dict.fromkeys(named, _SCALAR) | {"gpu_request": {"enum": list(GPU_REQUESTS)}}
    config["properties"]["slurm"] = {"type": "object", "properties": slurm}
    launcher = {name: config["properties"][name] for name in LAUNCHER_KEYS}
    config["properties"]["launcher"] = {
        "type": "object",
        "properties": launcher,
        "required": config["required"],
    }
    config["anyOf"] = [
        {"required": ["launcher"]},
        {"required": ["schema_version", *config.pop("required")]},
    ]

    section, task = JobSection.model_json_schema(), Task.model_json_schema()
    parts = section.pop("$defs") | task.pop("$defs")
    section["properties"]["tasks"]["items"] = task
    jobs = {"title": "Job file", "type": "object", "additionalProperties": section, "$defs": parts}

    metadata = Metadata.model_json_schema()
    metadata["$defs"]["ModelConfig"]["properties"]["dtypes"] = {
        "type": ["array", "object", "string"]
    }
    whole = {"cluster_config": config, "job_file": jobs, "metadata": metadata}
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {f"{name}.schema.json": draft | _as_written(schema) for name, schema in whole.items()}


def _as_written(schema: Any) -> Any:
    """Our readers take a number for text, one item for a list, and nothing for a default."""
    if isinstance(schema, list):
        return [_as_written(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    loose = {name: _as_written(value) for name, value in schema.items()}
    others = {
        "string": _SCALAR["type"],
        "array": ["array", "string", "integer"],
        "object": ["object", "null"],
    }
    if isinstance(loose.get("type"), str):
        loose["type"] = others.get(loose["type"], loose["type"])
    return loose


if __name__ == "__main__":
    for file_name, content in schemas().items():
        Path(sys.argv[1], file_name).write_text(json.dumps(content, indent=1) + "\n")
