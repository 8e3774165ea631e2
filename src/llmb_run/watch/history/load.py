"""Loading the history of an install or an archive."""

from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import Warn
from llmb_run.jobs.tracking import current_records
from llmb_run.report.filters import Filter
from llmb_run.runs.archive import archived_records
from llmb_run.runs.store import Store
from llmb_run.watch.history.build import build_history
from llmb_run.watch.history.index import SampleCache
from llmb_run.watch.history.model import History
from llmb_run.watch.history.samples import Sampler


def history_of(cluster: Cluster, chosen: Filter, warn: Warn) -> History:
    """Return the history of an install's runs, with the current state of their jobs."""
    index = SampleCache(Store(cluster.config.llmb_install))
    rest = current_records(cluster, warn, index)
    index.save()
    samples = [*index.samples, *map(index.sampler.sample, rest.runs)]
    return build_history(samples, chosen, rest.damaged)


def history_of_archive(archive: Path, chosen: Filter, warn: Warn) -> History:
    """Return the history of the runs in an archive."""
    with archived_records(archive, warn) as records:
        samples = list(map(Sampler().sample, records.runs))
    return build_history(samples, chosen, records.damaged)
