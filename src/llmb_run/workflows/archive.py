"""Packing an install's records and logs, without its secrets."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path

from llmb_run import __version__
from llmb_run.config.cluster import Cluster
from llmb_run.config.layers import known_secrets
from llmb_run.config.models import Warn
from llmb_run.contract.errors import UserError
from llmb_run.contract.files import read_json
from llmb_run.contract.paths import format_by_ending, user_path
from llmb_run.contract.result import RESULT_FILE, SCHEMA_VERSION
from llmb_run.contract.secrets import is_ordinary, secret_values
from llmb_run.launch.llmb_config import release_version
from llmb_run.results.archive import write_archive
from llmb_run.runs.record import RECORD_FILE, read_stored
from llmb_run.runs.run import Run
from llmb_run.runs.scrubbing import Scrubber
from llmb_run.runs.store import Store
from llmb_run.workflows.referrers import remember
from llmb_run.workflows.tracking import current_records


def make_archive(cluster: Cluster, output: Path | None, warn: Warn) -> tuple[Path, int]:
    """Write an archive to this file or folder, and give its path and its number of files."""
    config = cluster.config
    records = current_records(cluster, warn)
    runs = records.runs
    if not any(config.llmb_install.glob("workloads/*/experiments/*")):
        raise UserError(f"There are no runs in {config.llmb_install} to archive.")
    if unfinished := [run for run in runs if not run.status.ended]:
        warn(f"{len(unfinished)} job(s) have not ended, and go in as they stand.")

    stamp = datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%SZ")
    target = user_path(output or config.llmb_install).absolute()
    if target.is_dir():
        target /= f"llmb-archive_{release_version(config.llmb_repo) or __version__}_{stamp}.tar.zst"
    else:
        format_by_ending(target, dict.fromkeys((".zst", ".tzst", "")), ", as in runs.tar.zst")
    target.parent.mkdir(parents=True, exist_ok=True)
    root = f"llmb-archive-{stamp}"
    damaged = [damage.path for damage in records.damaged]
    count = write_archive(
        config.llmb_install, target, root, damaged, _scrubber(cluster, runs), warn
    )
    remember(Store(config.llmb_install), "baseline", target, warn)
    return target, count


def _scrubber(cluster: Cluster, runs: Sequence[Run]) -> Scrubber:
    names = cluster.config.secrets
    values = known_secrets(cluster)
    # A name may have been listed when a job ran, and not be now. But records also name variables
    # that had a password in a URL, or that an earlier release took for secrets, such as paths.
    recorded_names = {name for run in runs for name in run.record.secrets}
    for value in known_secrets(cluster, recorded_names):
        if not is_ordinary(value) and "/" not in value:
            values.add(value)
    # An earlier release stored some secrets in clear, and the logs may repeat them.
    for run in runs:
        for variables in _stored_variables(run):
            values.update(secret_values(variables, names))
    return Scrubber(names, values)


def _stored_variables(run: Run) -> Iterator[Mapping[str, object]]:
    """A run's variables as its files have them. Its record and result have them masked."""
    with contextlib.suppress(FileNotFoundError):  # it has just been deleted or resumed
        record = read_stored(run.dir, RECORD_FILE)
        yield record["env"]
        yield record.get("overrides", {})
        if run.result:
            yield read_json(run.dir / RESULT_FILE, SCHEMA_VERSION).get("environment", {})
