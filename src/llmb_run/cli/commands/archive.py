"""`llmb-run archive`."""

import os
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated

from typer import Option

from llmb_run import __version__
from llmb_run.cli.context import load_cluster
from llmb_run.cli.output import print_out, warn
from llmb_run.contract.errors import UserError
from llmb_run.contract.secrets import secret_values
from llmb_run.launch.llmb_config import release_version
from llmb_run.launch.tracking import current_runs
from llmb_run.results.archive import write_archive


def archive(
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="PATH", help="Default: in the install.")
    ] = None,
) -> None:
    """Pack the records and logs, without checkpoints, traces or secrets."""
    cluster = load_cluster()
    config, runs = cluster.config, current_runs(cluster, warn)
    if not any(config.llmb_install.glob("workloads/*/experiments/*")):
        raise UserError(f"There are no runs in {config.llmb_install} to archive.")
    if unfinished := sum(not run.status.ended for run in runs):
        warn(f"{unfinished} job(s) have not ended, and go in as they stand.")
    stamp = datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%SZ")
    target = (output or config.llmb_install).expanduser().absolute()
    if target.is_dir():
        target /= f"llmb-archive_{release_version(config.llmb_repo) or __version__}_{stamp}.tar.zst"
    names = {*config.secrets, *(name for run in runs for name in run.record.secrets)}
    layers = [os.environ, config.environment]
    layers += [cluster.workload(key).environment for key in config.workloads.config]
    values = sorted({v for layer in layers for v in secret_values(layer, names)}, key=len)[::-1]
    target.parent.mkdir(parents=True, exist_ok=True)
    count = write_archive(config.llmb_install, target, f"llmb-archive-{stamp}", names, values)
    print_out(f"Archived {count} files in {target}")
