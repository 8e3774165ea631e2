"""Following an install's or an archive's runs over time."""

from pathlib import Path

from llmb_run.config.cluster import Cluster
from llmb_run.config.models import Warn
from llmb_run.results.archive_reader import archived_records
from llmb_run.results.filters import Filter
from llmb_run.results.history.build import build_history
from llmb_run.results.history.index import Index
from llmb_run.results.history.model import History
from llmb_run.results.history.samples import Sampler
from llmb_run.runs.store import Store
from llmb_run.workflows.tracking import current_records


def history_of(cluster: Cluster, chosen: Filter, warn: Warn) -> History:
    """The history of an install's runs, as they are now."""
    index = Index(Store(cluster.config.llmb_install))
    rest = current_records(cluster, warn, index)
    index.save()
    samples = [*index.samples, *map(index.sampler.sample, rest.runs)]
    return build_history(samples, chosen, rest.damaged)


def history_of_archive(archive: Path, chosen: Filter, warn: Warn) -> History:
    """The history of the runs in an archive."""
    with archived_records(archive, warn) as records:
        samples = list(map(Sampler().sample, records.runs))
    return build_history(samples, chosen, records.damaged)
