"""Rebuilding a job's missing or damaged run.json from its llmb-config file."""

import contextlib
import re
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import yaml

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json, parse_json, read_stored_bytes, set_aside, to_json
from llmb_run.contract.records.spec import NATIVE, SPEC_FILE, JobSpec
from llmb_run.contract.secrets.masking import masked
from llmb_run.runs.record import MAX_BYTES, RECORD_FILE, Record, unusable_fields
from llmb_run.runs.run import STATE_FILE, Run
from llmb_run.runs.store import Store
from llmb_run.yamlfile import parse_yaml

# The errors that a file with the wrong structure may cause.
_NOT_A_JOB = (LookupError, TypeError, ValueError, AttributeError, OverflowError, yaml.YAMLError)
# Fields to take from a damaged record, since a llmb-config file lacks them or is less exact.
_SALVAGED = (
    *("id", "name", "params", "incidental_params", "secrets", "handle"),
    *("batch", "batch_job", "user", "tag", "resources"),
)


@dataclass(frozen=True)
class DescribedJob:
    """A llmb-config_<JOBID>.yaml, and the partial record built from it."""

    path: Path
    record: Record


def read_description(store: Store, path: Path, secret_names: Collection[str]) -> DescribedJob:
    """Read a llmb-config file. Raise UserError if it, or the spec.json next to it, is unusable."""
    try:
        text = read_stored_bytes(path, MAX_BYTES).decode("utf-8-sig")
        parse_yaml(text, path)  # only to enforce the size limits: it reads every value as text
        record = _record(store, path, yaml.safe_load(text), secret_names)
        is_usable = not unusable_fields(parse_json(to_json(record).encode()))
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing. Restore it.") from None
    except _NOT_A_JOB:
        is_usable = False
    if not is_usable:
        raise UserError("it does not describe a job.")
    return DescribedJob(path, record)


def record_of(jobs: Sequence[DescribedJob]) -> Record:
    """Merge the jobs of a run into one record. A run that was resumed has several jobs."""
    *earlier, last = sorted((job.record for job in jobs), key=_age)
    return replace(last, earlier_job_ids=[str(record.job_id) for record in earlier])


def job_id_in(folder: Path) -> str | None:
    """Return the job id that is still readable in a damaged run directory, if there is one."""
    for name in (RECORD_FILE, STATE_FILE):
        with contextlib.suppress(FileNotFoundError, UserError):
            content = read_stored_bytes(folder / name, MAX_BYTES)
            if found := re.search(rb'"job_id": *"([\w.-]+)"', content):
                return found[1].decode()
    return None


def replace_record(folder: Path, record: Record) -> Run:
    """Save this record in a run directory. Keep the damaged one, and reuse its valid fields."""
    path = folder / RECORD_FILE
    run = Run(folder, replace(record, **_valid_fields(path, record)))
    with contextlib.suppress(FileNotFoundError):
        set_aside(path)
    run.save()
    return run


def _valid_fields(path: Path, record: Record) -> Json:
    try:
        stored = parse_json(read_stored_bytes(path, MAX_BYTES))
    except (FileNotFoundError, UserError, ValueError):
        return {}
    if not isinstance(stored, dict):
        return {}
    wrong = unusable_fields(stored | {"launcher_type": record.launcher_type})
    return {name: stored[name] for name in _SALVAGED if stored.get(name) and name not in wrong}


def _age(record: Record) -> tuple[float, int, str]:
    """Return a sort key. Times are in whole seconds, so the higher job id breaks a tie."""
    job_id = str(record.job_id)
    return record.submitted_at, len(job_id), job_id


def _record(store: Store, path: Path, content: Json, secret_names: Collection[str]) -> Record:
    key = path.relative_to(store.install / "workloads").parts[0]
    job = content["job_info"]
    model = content["model_info"]
    given = content.get("job_config") or {}
    kind = job.get("launcher_type") or "unknown"
    overrides = masked(given.get("model_overrides") or {}, secret_names)
    env = masked(given.get("env_overrides") or {}, secret_names)
    spec = JobSpec.load(path.parent / SPEC_FILE) if kind == NATIVE else None
    return Record(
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
        env={name: str(value) for name, value in env.items()},
        secrets=spec.secrets if spec else [],
        # Enough to describe the job again if it is resumed.
        settings={
            "workload_info": content["workload_info"],
            "model_info": model,
            "cluster_info": {"llmb_install": str(store.install)},
            "container_info": masked(content.get("container_info") or {}),
            "job_config": {**given, "env_overrides": env, "model_overrides": overrides},
        },
        job_id=str(job["job_id"]),
        output_dir=None if spec else str(path.parent),
    )
