"""The install that a command works on."""

from llmb_run.cli.output import warn
from llmb_run.config.cluster import Cluster, find_config, read_cluster


def load_cluster() -> Cluster:
    """Read the config in the current directory, or else in $LLMB_INSTALL."""
    return read_cluster(find_config(), warn)
