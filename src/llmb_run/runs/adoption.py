"""Making records for jobs of which only a llmb-config_<JOBID>.yaml is left."""

import uuid
from datetime import datetime
from pathlib import Path

from llmb_run.contract.files import Json
from llmb_run.contract.secrets import masked
from llmb_run.contract.spec import NATIVE, SPEC_FILE, JobSpec
from llmb_run.runs.record import Record
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store


def adopt(store: Store, path: Path, content: Json) -> Run:
    """Make a run of the job that this file describes.

    Raises KeyError, TypeError or ValueError if the file lacks what a record needs.
    """
    key = path.relative_to(store.install / "workloads").parts[0]
    job = content["job_info"]
    model = content["model_info"]
    given = content.get("job_config") or {}
    kind = job.get("launcher_type") or "unknown"
    overrides = masked(given.get("model_overrides") or {})
    spec = JobSpec.load(path.parent / SPEC_FILE) if kind == NATIVE else None
    record = Record(
        id=uuid.uuid4().hex,
        workload=key,
        model_size=str(model["model_size"]),
        dtype=model["dtype"],
        scale=int(model["scale"]),
        gpu_type=model["gpu_type"],
        profile=bool(given.get("profile_enabled")),
        proxy=bool(given.get("proxy")),
        scheduler=job.get("scheduler", "slurm"),
        launcher_type=kind,
        framework=content["workload_info"]["framework"],
        name=f"{key}_{model['model_size']}_{model['dtype']}",
        submitted_at=datetime.fromisoformat(str(job["launch_time"])).timestamp(),
        params=spec.params if spec else overrides,
        overrides=overrides,
        env=masked(given.get("env_overrides") or {}),
        secrets=spec.secrets if spec else [],
        settings={"container_info": content.get("container_info") or {}},
        job_id=str(job["job_id"]),
        output_dir=None if spec else str(path.parent),
    )
    run = Run(path.parent, record) if spec else store.create(record)
    run.save()
    return run
