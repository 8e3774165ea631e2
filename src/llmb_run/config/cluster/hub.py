"""Where a workload's jobs find the Hugging Face hub, its token and its cache."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from llmb_run.config.cluster.layers import merged_environment
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import UserError
from llmb_run.contract.paths import user_path

NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1"}
# A job's other variables, such as PYTHONPATH, are for its nodes and may break a process here.
_HUB_VARIABLE = re.compile(
    r"(HF|HUGGING_?FACE|SSL_CERT)_.*|.*_(PROXY|CA_BUNDLE)|TRANSFORMERS_OFFLINE", re.IGNORECASE
)
_TIMEOUT_S = 60

HubSettings = frozenset[tuple[str, str]]


def hf_home(cluster: Cluster) -> Path:
    """Return the install's Hugging Face cache."""
    return cluster.config.llmb_install / "cache" / "huggingface"


def hub_environment(
    cluster: Cluster, workload: str, job_env: Mapping[str, str], in_container: bool = False
) -> dict[str, str]:
    """Return the variables that give a process on this machine the job's hub, token and cache.

    This mirrors what environment.sh.j2 sets in the job.
    """
    shell = dict(os.environ)
    users_home = user_path(shell.get("HF_HOME") or "~/.cache/huggingface")
    shell["HF_TOKEN_PATH"] = shell.get("HF_TOKEN_PATH") or str(users_home / "token")
    if in_container or cluster.container(workload) or not shell.get("HF_HOME"):
        shell["HF_HOME"] = str(hf_home(cluster))
    return merged_environment(cluster, workload, job_env, base=shell) | NO_TELEMETRY


def hub_settings(
    cluster: Cluster, workload: str, job_env: Mapping[str, str], in_container: bool = False
) -> HubSettings:
    """Return only the hub's own variables from `hub_environment`."""
    variables = hub_environment(cluster, workload, job_env, in_container)
    return frozenset(item for item in variables.items() if _HUB_VARIABLE.fullmatch(item[0]))


def config_text(settings: HubSettings, model: str, may_download: bool) -> str | None:
    """Run `llmb_run.hub.config_text` in a process with these settings, and return its result."""
    command = [
        sys.executable,
        "-m",
        "llmb_run.hub",
        model,
        "download" if may_download else "cached",
    ]
    env = os.environ | dict(settings) | {"PYTHONIOENCODING": "utf-8"}
    try:
        done = subprocess.run(
            command, env=env, capture_output=True, encoding="utf-8", timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise UserError(
            f"Fetching config.json of {model} timed out after {_TIMEOUT_S} s. Give a local path."
        ) from None
    if done.returncode:
        raise UserError(done.stdout.strip() or done.stderr.strip().rpartition("\n")[2])
    return done.stdout or None
