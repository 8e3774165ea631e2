"""Looks up the values of a job's secrets, since records store only their names."""

import os
from collections.abc import Mapping, Sequence

from llmb_run.config.cluster.layers import known_secrets, merged_environment
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import UserError
from llmb_run.contract.secrets.masking import param_variable
from llmb_run.runs.run import Run
from llmb_run.runs.secrets.run_secrets import scrubber_of
from llmb_run.runs.secrets.scrubbing import Scrubber


def secret_variables(
    names: Sequence[str], cluster: Cluster, workload: str, given: Mapping[str, str]
) -> dict[str, str]:
    """Return the value of each of these variables, from --env, the config or the shell."""
    known = merged_environment(cluster, workload, given, base=os.environ)
    if missing := [name for name in names if name not in known]:
        raise UserError(
            f"The job needs the secret {', '.join(missing)}. Export it, or give it with --env."
        )
    return {name: known[name] for name in names}


def secret_param(name: str, cluster: Cluster, workload: str, given: Mapping[str, str]) -> str:
    """Return a secret parameter's value, from any environment variable that can set it."""
    known = merged_environment(cluster, workload, given, base=os.environ)
    for variable in (name, name.upper(), param_variable(name)):
        if variable in known:
            return known[variable]
    raise UserError(
        f"The job needs the secret {name}. Give it with --set, or export {param_variable(name)}."
    )


def log_scrubber(run: Run, cluster: Cluster) -> Scrubber:
    """Return a scrubber for a run's own secrets, and those in the config and the user's shell."""
    return scrubber_of(run, cluster.config.secrets, known_secrets(cluster))
