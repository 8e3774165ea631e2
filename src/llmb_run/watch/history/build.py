"""Putting together the history of an install or an archive."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

from llmb_run import __version__
from llmb_run.accept.memory import standings_of
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import Warn
from llmb_run.jobs.tracking import current_records
from llmb_run.report.filters import Filter
from llmb_run.report.key import with_qualifiers
from llmb_run.report.model import Setup
from llmb_run.report.standing import Standings
from llmb_run.runs.archive import archived_records
from llmb_run.runs.store import Damage, Store
from llmb_run.runs.tags import is_acceptance_tag
from llmb_run.watch.history.differences import SlowNodes, differences_of
from llmb_run.watch.history.index import SampleCache
from llmb_run.watch.history.lines import lines_of
from llmb_run.watch.history.model import ConfigurationHistory, History, Night, NodeHistory, RunRow
from llmb_run.watch.history.nodes import node_histories
from llmb_run.watch.history.samples import Nightly, RunSample, Sampler, by_night, nights_of
from llmb_run.watch.history.trends import trends_of


def history_of(cluster: Cluster, chosen: Filter, warn: Warn) -> History:
    """Return the history of an install's runs, with the current state of their jobs."""
    index = SampleCache(Store(cluster.config.llmb_install))
    rest = current_records(cluster, warn, index)
    index.save()
    samples = [*index.samples, *map(index.sampler.sample, rest.runs)]
    return build_history(
        samples, chosen, rest.damaged, standings_of(cluster.config.llmb_install, warn)
    )


def history_of_archive(archive: Path, chosen: Filter, warn: Warn) -> History:
    """Return the history of the runs in an archive."""
    with archived_records(archive, warn) as records:
        samples = list(map(Sampler().sample, records.runs))
    return build_history(samples, chosen, records.damaged)


def build_history(
    samples: Sequence[RunSample],
    chosen: Filter,
    damaged: Sequence[Damage] = (),
    standings: Standings | None = None,
) -> History:
    """Return the history of the matching runs. The runs of `accept` count only for the nodes."""
    samples = sorted(samples, key=lambda sample: (sample.run.submitted_at, sample.run.run_id))
    nights = nights_of(samples)  # of all runs, so that no filter moves a date
    shown = _admitted(samples, chosen)
    of_nodes = [
        sample
        for sample in _admitted(samples, chosen.with_acceptance())
        if is_acceptance_tag(sample.run.tag)
        or chosen.admits_batch(sample.run.batch, sample.run.tag)
    ]
    groups = sorted(lines_of(shown, nights), key=lambda line: line[0].conditions.setup.identity)
    setups = with_qualifiers([line[-1].conditions.setup for line in groups])
    labels = _distinct_labels(setups, groups)
    lines = {label: by_night(group, nights) for label, group in zip(labels, groups, strict=True)}
    label_of = {item: label for label, group in zip(labels, groups, strict=True) for item in group}
    nodes = node_histories(of_nodes, nights, lines, standings or Standings())
    slow = _slow_nodes(nodes)
    return History(
        llmb_run=__version__,
        generated_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        configurations=[
            _configuration(label, setup, lines[label], slow)
            for label, setup in zip(labels, setups, strict=True)
        ],
        nodes=nodes,
        runs=[_row(sample, nights[sample], label_of[sample]) for sample in shown],
        damaged=[damage.message for damage in damaged],
    )


def _admitted(samples: Sequence[RunSample], chosen: Filter) -> list[RunSample]:
    conditions = {sample.conditions for sample in samples}
    wanted = {item for item in conditions if chosen.admits(item.setup.identity)}
    return [
        sample
        for sample in samples
        if sample.conditions in wanted
        and chosen.admits_batch(sample.run.batch, sample.run.tag)
        and chosen.admits_time(sample.run.submitted_at)
        and chosen.admits_state(sample.run.state)
    ]


def _configuration(
    label: str, setup: Setup, line: Nightly, slow: SlowNodes
) -> ConfigurationHistory:
    differences = differences_of(line)
    nights = []
    for night, samples in line.items():
        outcomes = [sample.run.outcome for sample in samples]
        nights.append(Night(night, len(samples), outcomes.count("valid"), outcomes.count("failed")))
    return ConfigurationHistory(
        label, setup, nights, trends_of(line, differences, slow), differences
    )


def _distinct_labels(setups: Sequence[Setup], lines: Sequence[Sequence[RunSample]]) -> list[str]:
    """Number duplicate labels. A trial and the line that later adopted it end in the same setup."""
    labels = [setup.label for setup in setups]
    seen = Counter[str]()
    for position in sorted(range(len(lines)), key=lambda position: -len(lines[position])):
        label = labels[position]
        seen[label] += 1
        if seen[label] > 1:
            labels[position] = f"{label} ({seen[label]})"
    return labels


def _slow_nodes(nodes: Sequence[NodeHistory]) -> SlowNodes:
    slow: SlowNodes = {}
    for node in nodes:
        for item in node.nights:
            if item.is_slow:
                slow.setdefault(item.night, set()).add(node.node)
    return slow


def _row(sample: RunSample, night: str, label: str) -> RunRow:
    run = sample.run
    setup = sample.conditions.setup
    submitted_at = datetime.fromtimestamp(int(run.submitted_at), timezone.utc)
    return RunRow(
        night=night,
        submitted_at=submitted_at.isoformat(),
        configuration=label,
        workload=setup.workload,
        model_size=setup.model_size,
        dtype=setup.dtype,
        scale=setup.scale,
        job_id=run.job_id,
        run_id=run.run_id,
        batch=run.batch,
        tag=run.tag,
        state=run.state,
        outcome=run.outcome,
        reason=run.reason,
        nodes=run.nodes,
        flagged_nodes=sorted({node for nodes in run.flagged.values() for node in nodes}),
        metrics=run.metrics,
        step_breakdown_s=run.step_breakdown_s,
        measurements={f"{item.title} ({item.unit})": item.median for item in run.measured},
        settings={**setup.overrides, **setup.env},
        versions=sample.conditions.versions,
    )
