"""The old entry point of `run_batch`, until its callers have moved."""

from typing import Any

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import Warn
from llmb_run.jobs.run_batch import BatchRunner, Listener, Slot, Submission, Work

__all__ = ["Listener", "Slot", "Work", "submit"]


def submit(
    work: Work,
    cluster: Cluster,
    warn: Warn,
    listener: Listener[Any],
    tag: str | None = None,
    dump_env: bool = False,
    postprocess: bool = True,
) -> Submission:
    """See `BatchRunner.submit`."""
    return BatchRunner(cluster, warn, listener).submit(work, tag, dump_env, postprocess)
