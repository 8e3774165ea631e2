"""The install that a command works on."""

from llmb_run.cli.app import command_scope
from llmb_run.cli.terminal.output import warn
from llmb_run.config.cluster.model import Cluster, find_config, read_cluster
from llmb_run.contract.sharing import writing_in


def load_cluster() -> Cluster:
    """Read the config in the current directory, or else in $LLMB_INSTALL.

    If the install is shared, everything that the command then writes is accessible to its group.
    """
    cluster = read_cluster(find_config(), warn)
    command_scope.enter_context(writing_in(cluster.config.llmb_install))
    return cluster
