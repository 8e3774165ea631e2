"""Choosing an archive's path, and the secrets to mask in each of its files."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from pathlib import Path

from llmb_run import __version__
from llmb_run.config.cluster.layers import known_secrets
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.paths import format_by_ending, user_path
from llmb_run.contract.secrets.masking import is_ordinary
from llmb_run.jobs.tracking import current_records
from llmb_run.recipes.llmb_config import release_version
from llmb_run.runs.run import Run
from llmb_run.runs.secrets.fingerprints import Fingerprint, read_fingerprints
from llmb_run.runs.secrets.run_secrets import scrubber_of
from llmb_run.runs.secrets.scrubbing import Scrubber
from llmb_run.runs.store import Store
from llmb_run.storage.archive.writer import write_archive
from llmb_run.storage.prune.referrers import remember


def make_archive(cluster: Cluster, output: Path | None, warn: Warn) -> tuple[Path, int]:
    """Write an archive to this file or folder, and return its path and its number of files."""
    config = cluster.config
    records = current_records(cluster, warn)
    runs = records.runs
    if not any(config.llmb_install.glob("workloads/*/experiments/*")):
        raise UserError(f"There are no runs in {config.llmb_install} to archive.")
    if unfinished := [run for run in runs if not run.status.ended]:
        warn(f"{len(unfinished)} job(s) have not ended, and are archived in their current state.")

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
        config.llmb_install, target, root, damaged, _scrubbers(cluster, runs, warn), warn
    )
    remember(Store(config.llmb_install), "baseline", target, warn)
    return target, count


def _scrubbers(cluster: Cluster, runs: Sequence[Run], warn: Warn) -> Callable[[Path], Scrubber]:
    """Return a function that gives the scrubber for each file."""
    names = cluster.config.secrets
    values = known_secrets(cluster)
    # A run's record may name secrets that the config no longer lists. Not every such variable has a
    # secret value now: it may be a path, or a URL that had a password in it when the job ran.
    recorded_names = {name for run in runs for name in run.record.secrets}
    for value in known_secrets(cluster, recorded_names):
        if not is_ordinary(value) and "/" not in value:
            values.add(value)
    fingerprints: dict[Path, set[Fingerprint]] = defaultdict(set)
    store = Store(cluster.config.llmb_install)
    for run in runs:
        own = scrubber_of(run, names)
        values.update(own.values)
        try:
            read_fingerprints(run.dir)
        except UserError as error:
            if not run.status.ended:
                raise UserError(
                    f"The secrets of job {run.record.job_id} cannot be masked in its logs: {error} "
                    "Wait until the job has ended, or ask its owner to make the archive."
                ) from None
            warn(f"Job {run.record.job_id} may have unmasked secrets outside its logs: {error}")
        fingerprints[run.dir].update(own.fingerprints)
        if not run.native:  # it may write anywhere in its workload's folder
            fingerprints[store.workload_dir(run.record.workload)].update(own.fingerprints)

    def scrubber_for(path: Path) -> Scrubber:
        nearest = next((folder for folder in path.parents if folder in fingerprints), None)
        return Scrubber(names, values, fingerprints[nearest] if nearest else ())

    return scrubber_for
