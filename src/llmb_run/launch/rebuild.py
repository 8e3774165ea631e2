"""Finding jobs that have no readable record: another launcher's, or ours after damage."""

import os
from pathlib import Path

import yaml

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.contract.errors import UserError
from llmb_run.launch.tracking import refresh
from llmb_run.runs.adoption import adopt
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store


def rebuild(cluster: Cluster, warn: Warn) -> tuple[list[Run], list[Run]]:
    """Works every state and result out anew. Gives all runs, and those that were adopted."""
    store = Store(cluster.config.llmb_install)
    runs, adopted = store.load(lambda message: None), []
    known = {
        (run.output_dir, id_)
        for run in runs
        for id_ in (run.record.job_id, *run.record.earlier_job_ids)
    }
    for folder, folders, names in os.walk(store.install / "workloads"):
        folders[:] = [name for name in folders if name not in ("code", "checkpoints")]
        for name in sorted(names):
            job_id = name.removeprefix("llmb-config_").removesuffix(".yaml")
            if name == f"llmb-config_{job_id}.yaml" and (Path(folder), job_id) not in known:
                path = Path(folder, name)
                try:
                    adopted.append(adopt(store, path, yaml.safe_load(path.read_bytes())))
                except (
                    KeyError,
                    TypeError,
                    ValueError,
                    AttributeError,
                    yaml.YAMLError,
                    UserError,
                    FileNotFoundError,
                ):
                    warn(f"Skipped {path}: it does not describe a job.")
    runs = store.load(warn)
    refresh(runs, cluster, warn, again=True)
    return runs, adopted
