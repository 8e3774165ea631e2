"""Packing an install's records and logs, without its secrets."""

import os
from collections.abc import Collection
from datetime import datetime, timezone
from pathlib import Path

from llmb_run import __version__
from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.contract.errors import UserError
from llmb_run.contract.secrets import secret_values
from llmb_run.launch.llmb_config import release_version
from llmb_run.results.archive import write_archive
from llmb_run.workflows.tracking import current_runs


def make_archive(cluster: Cluster, output: Path | None, warn: Warn) -> tuple[Path, int]:
    """Write an archive to this file or folder, and give its path and its number of files."""
    config = cluster.config
    runs = current_runs(cluster, warn)
    if not any(config.llmb_install.glob("workloads/*/experiments/*")):
        raise UserError(f"There are no runs in {config.llmb_install} to archive.")
    if unfinished := [run for run in runs if not run.status.ended]:
        warn(f"{len(unfinished)} job(s) have not ended, and go in as they stand.")

    stamp = datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%SZ")
    target = (output or config.llmb_install).expanduser().absolute()
    if target.is_dir():
        target /= f"llmb-archive_{release_version(config.llmb_repo) or __version__}_{stamp}.tar.zst"
    target.parent.mkdir(parents=True, exist_ok=True)
    names = {*config.secrets, *(name for run in runs for name in run.record.secrets)}
    values = _secret_values(cluster, names)
    count = write_archive(config.llmb_install, target, f"llmb-archive-{stamp}", names, values)
    return target, count


def _secret_values(cluster: Cluster, names: Collection[str]) -> list[str]:
    """Those of every layer, overridden or not. The longest first, as one may contain another."""
    config = cluster.config
    layers = [os.environ, config.environment]
    layers += [cluster.workload(key).environment for key in config.workloads.config]
    values = {value for layer in layers for value in secret_values(layer, names)}
    return sorted(values, key=len, reverse=True)
