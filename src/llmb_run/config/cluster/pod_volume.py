"""The volume that pods share, where the launcher has no file system in common with its jobs."""

from pathlib import Path

from llmb_run.config.cluster.model import ClusterConfig
from llmb_run.config.cluster.pod_template import OWN_MOUNTS

# Where a pod has its volume claim mounted.
POD_VOLUME = OWN_MOUNTS["work"]


def unseen_root_of(config: ClusterConfig) -> str | None:
    """The folder that this cluster's jobs can read but this machine cannot, if there is one."""
    if config.traits.shared_filesystem or Path(POD_VOLUME).exists():
        return None
    return POD_VOLUME
