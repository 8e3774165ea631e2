"""JSON Schemas for editors. `python -m llmb_run.config.schemas FOLDER` writes them."""

import json
import sys
from pathlib import Path
from typing import Any

from pydantic import Field, create_model

from llmb_run.config.cluster.model import LAUNCHER_KEYS, ClusterConfig
from llmb_run.config.cluster.schedulers import WITH_SETTINGS, settings_class
from llmb_run.config.cluster.slurm import GPU_REQUESTS, LOSSES
from llmb_run.config.jobfile import JobFileTask, JobSection
from llmb_run.config.workload.metadata import Metadata
from llmb_run.contract.files import Json

_SCALAR = {"type": ["string", "number", "boolean", "null"]}


def schemas() -> dict[str, Json]:
    """Return every schema, by file name."""
    by_name = {
        "cluster_config": _cluster_config(),
        "job_file": _job_file(),
        "metadata": _metadata(),
    }
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {f"{name}.schema.json": draft | _loosened(schema) for name, schema in by_name.items()}


def _cluster_config() -> Json:
    """Return one schema that accepts both versions of the config."""
    models = {name: settings_class(name) for name in WITH_SETTINGS}
    sections: dict[str, Any] = {
        name: (model, Field(default_factory=model)) for name, model in models.items()
    }
    config: Json = create_model(
        "ClusterConfig", __base__=ClusterConfig, **sections
    ).model_json_schema()
    named = ("account", "gpu_partition", "gpu_gres", "cpu_partition", "cpu_gres")
    slurm = dict.fromkeys(named, _SCALAR) | {"gpu_request": {"enum": list(GPU_REQUESTS)}}
    omit = {"type": "array", "items": {"type": "string", "examples": list(LOSSES)}}
    config["properties"]["slurm"] = {
        "description": ClusterConfig.model_fields["slurm"].description,
        "type": "object",
        "properties": {**slurm, "omit": omit},
    }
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
    return config


def _job_file() -> Json:
    section = JobSection.model_json_schema()
    task = JobFileTask.model_json_schema()
    parts = section.pop("$defs") | task.pop("$defs")
    section["properties"]["tasks"]["items"] = task
    return {"title": "Job file", "type": "object", "additionalProperties": section, "$defs": parts}


def _metadata() -> Json:
    metadata = Metadata.model_json_schema()
    metadata["$defs"]["ModelConfig"]["properties"]["dtypes"] = {
        "type": ["array", "object", "string"]
    }
    return metadata


def _loosened(schema: Any) -> Any:
    """Accept what our readers accept: a number as text, one item as a list, null as a default."""
    if isinstance(schema, list):
        return [_loosened(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    loose = {name: _loosened(value) for name, value in schema.items()}
    accepted_types = {
        "string": _SCALAR["type"],
        "array": ["array", "string", "integer"],
        "object": ["object", "null"],
    }
    if isinstance(loose.get("type"), str):
        loose["type"] = accepted_types.get(loose["type"], loose["type"])
    return loose


if __name__ == "__main__":
    for file_name, content in schemas().items():
        Path(sys.argv[1], file_name).write_text(json.dumps(content, indent=1) + "\n")
