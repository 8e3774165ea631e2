"""Finding jobs that have no readable record: another launcher's, or ours after damage."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.contract.errors import UserError
from llmb_run.runs.adoption import adopt
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store
from llmb_run.workflows.tracking import refresh

# What reading a llmb-config file of the wrong shape may raise.
_NOT_A_JOB = (
    KeyError,
    TypeError,
    ValueError,
    AttributeError,
    yaml.YAMLError,
    UserError,
    FileNotFoundError,
)


def rebuild(cluster: Cluster, warn: Warn) -> tuple[list[Run], list[Run]]:
    """Work every state and result out anew. Give all runs, and those that were adopted."""
    store = Store(cluster.config.llmb_install)
    known = {
        (run.output_dir, job_id)
        for run in store.load(lambda message: None).runs  # a damaged record may be replaced below
        for job_id in (run.record.job_id, *run.record.earlier_job_ids)
    }
    adopted = []
    for path, job_id in _llmb_config_files(store.install / "workloads"):
        if (path.parent, job_id) not in known:
            try:
                adopted.append(adopt(store, path, yaml.safe_load(path.read_bytes())))
            except _NOT_A_JOB:
                warn(f"Skipped {path}: it does not describe a job.")
    runs = store.load(warn).runs
    refresh(runs, cluster, warn, again=True)
    return runs, adopted


def _llmb_config_files(root: Path) -> Iterator[tuple[Path, str]]:
    """Each llmb-config_JOBID.yaml, and its job's id."""
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in ("code", "checkpoints")]
        for name in sorted(names):
            if match := re.fullmatch(r"llmb-config_(.*)\.yaml", name):
                yield Path(folder, name), match[1]
