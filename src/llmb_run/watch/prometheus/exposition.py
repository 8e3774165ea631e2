"""The latest results in Prometheus's text format, for node-exporter's textfile collector."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from llmb_run.accept.memory import standings_of
from llmb_run.accept.record import AcceptanceAttempt
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.files import write_atomically, write_output_file
from llmb_run.contract.records.measurement import PLACE_LABELS, Finding, title_of
from llmb_run.contract.records.result import DEVICE_SPEED
from llmb_run.report.faults import Fault
from llmb_run.report.metrics import METRICS
from llmb_run.report.model import Outcome, Verdict
from llmb_run.report.node_speeds import single_node_speeds
from llmb_run.report.selection import RunSelection
from llmb_run.report.standing import ROOT, Standing, Standings
from llmb_run.watch.prometheus.watched import RunState, Watch, Watched

_HELP = {
    "export_timestamp_seconds": "When this file was written.",
    "unreadable_records": "The number of run, batch and acceptance records that could not be read.",
    "last_run_timestamp_seconds": "When the configuration's latest run was submitted.",
    "last_valid_run_timestamp_seconds": "When the configuration's latest valid run was submitted.",
    "runs": "The number of runs in the latest batch, by state.",
    **{
        metric.exported_name: f"The mean of {name} over the latest batch, in base units."
        for name, metric in METRICS.items()
    },
    "step_part_seconds": "The mean time of each part of a step, in the latest batch.",
    "verdict": "1 for the gate's verdict against the baseline, and 0 for the others.",
    "baseline_ratio": "The deciding metric relative to the baseline. Below 1 is worse.",
    "node_speed_ratio": "The node's speed relative to other ranks or repeats, in the latest batch.",
    "node_slow_ranks": "How many of the node's ranks were slow, in the latest batch.",
    "measurement": "A measurement's mean over the latest batch, in the unit of its label.",
    "findings": "The number of findings with these labels in the latest batch.",
    "open_fault_timestamp_seconds": "When a fault that no retest has cleared was last found.",
    "accept_fault_timestamp_seconds": "When accept found a fault that no retest has cleared.",
    "triage_verdict": "1 for the verdict of the partition's latest triage.",
    "triage_timestamp_seconds": "When the partition's latest triage ended.",
    "accept_verdict": "1 for the partition's latest verdict, or for fail while a fault is open.",
    "accept_narrowed": "1 for each cause that narrows the claim of the partition's acceptance.",
    "accept_timestamp_seconds": "When the partition's latest acceptance ended.",
    "accept_node_verdict": "1 for the node's latest verdict from accept.",
    "accept_node_timestamp_seconds": "When the node got its latest verdict from accept.",
    "accept_switch_verdict": "1 for the latest verdict from accept on the switch's uplink.",
    "accept_switch_timestamp_seconds": "When the switch got its latest verdict from accept.",
}
_PART_VERDICTS = ("pass", "fail", "untested")

_Labels = Mapping[str, object]
_Merge = Callable[[Sequence[float]], float]


def prometheus_text(
    selection: RunSelection, verdicts: Sequence[Verdict], max_age_s: int | None, warn: Warn
) -> str:
    """Return the export: each configuration's latest batch and verdict, and `accept`'s verdicts.

    Values that are older than `max_age_s` are left out.
    """
    now = time.time()
    oldest = now - (max_age_s or math.inf)
    watch = Watch(selection, verdicts, oldest)
    if not watch.configurations:
        warn("There is no run to export.")
    install = selection.store.install if selection.store else None
    standings = standings_of(install, warn) if install else Standings()
    # One node-exporter may serve the files of several installs, or of several tags.
    common = {"install": install, "tag": ",".join(sorted(selection.chosen.tags or []))}
    triages = _triages(install, standings, oldest) if install else {}
    return _as_prometheus(watch, standings, triages, common, now)


def _triages(install: Path, standings: Standings, oldest: float) -> dict[str, Standing]:
    """Return each partition's latest triage, unless it is older than `oldest`."""
    latest = {}
    for name, status in standings.statuses.items():
        # A triage tests no node for good, so other acceptances' requests need not be read.
        if status and not status.tested_nodes and status.finished_at.timestamp() >= oldest:
            with suppress(UserError, OSError):  # its faults are exported all the same
                if AcceptanceAttempt(install / ROOT / name).request.is_triage:
                    ended = status.finished_at.timestamp()
                    latest[status.partition or ""] = Standing(status.verdict, ended)
    return latest


def write_textfile(path: Path, text: str) -> None:
    """Write a file atomically, so that node-exporter's user can read it whatever the umask."""
    if path.exists() and not path.is_file():
        write_output_file(path, text)
        return
    path = path.resolve()
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir(exist_ok=True)
            folder.chmod(folder.stat().st_mode | 0o055)
    write_atomically(path, text, 0o644, durable=True, exact_mode=True)


class _Gauges(Collector):
    """Samples by name and labels. Duplicates are merged, since Prometheus refuses them."""

    def __init__(self, common: _Labels) -> None:
        self._common = common
        self._values: dict[str, dict[tuple[tuple[str, str], ...], list[float]]] = {}
        self._merges: dict[str, _Merge] = {}

    def add(self, name: str, labels: _Labels, value: float | None, merge: _Merge = max) -> None:
        if value is None:
            return
        # To Prometheus, an empty label is the same as none.
        texts = {label: _as_utf8(given) for label, given in {**self._common, **labels}.items()}
        key = tuple(sorted((label, text) for label, text in texts.items() if text))
        self._values.setdefault(name, {}).setdefault(key, []).append(value)
        self._merges[name] = merge

    def add_verdict(self, name: str, labels: _Labels, given: str, possible: Iterable[str]) -> None:
        """Add a series for each possible verdict, so that a new verdict changes no label."""
        for verdict in possible:
            self.add(name, {**labels, "verdict": verdict}, int(verdict == given))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, samples in sorted(self._values.items()):
            family = GaugeMetricFamily(f"llmb_{name}", _HELP[name])
            for labels, values in sorted(samples.items()):
                family.add_sample(family.name, dict(labels), self._merges[name](values))
            yield family


def _as_prometheus(
    watch: Watch, standings: Standings, triages: Mapping[str, Standing], common: _Labels, now: float
) -> str:
    """Return the text of the file. Every series has the `common` labels."""
    gauges = _Gauges(common)
    gauges.add("export_timestamp_seconds", {}, now)
    gauges.add("unreadable_records", {}, len(watch.damaged) + standings.unreadable)
    for watched in watch.configurations:
        workload, model_size, dtype, scale = watched.name.identity
        labels = {
            "workload": workload,
            "model_size": model_size,
            "dtype": dtype,
            "scale": scale,
            "settings": watched.name.as_flags(),
        }
        _add_state(gauges, labels, watched)
        _add_values(gauges, labels, watched)
        _add_nodes(gauges, labels, watched)
    for run, fault in watch.open_faults():
        for place in _places(fault):
            gauges.add("open_fault_timestamp_seconds", place, run.record.submitted_at)
    for _, found in standings.open_faults():
        if not found.is_doubt:
            gauges.add("accept_fault_timestamp_seconds", _part_of(found), found.time)
    _add_standings(gauges, "triage", "partition", triages, get_args(Outcome))
    _add_standings(gauges, "accept", "partition", standings.partitions, get_args(Outcome))
    for partition, standing in standings.partitions.items():
        for cause in standing.narrowed:
            gauges.add("accept_narrowed", {"partition": partition, "by": cause}, 1)
    _add_standings(gauges, "accept_node", "node", standings.nodes, _PART_VERDICTS)
    _add_standings(gauges, "accept_switch", "switch", standings.switches, _PART_VERDICTS)
    registry = CollectorRegistry()
    registry.register(gauges)
    return generate_latest(registry).decode()


def _add_state(gauges: _Gauges, labels: _Labels, watched: Watched) -> None:
    gauges.add("last_run_timestamp_seconds", labels, watched.submitted_at)
    gauges.add("last_valid_run_timestamp_seconds", labels, watched.last_valid_at)
    for state in get_args(RunState):
        gauges.add("runs", {**labels, "state": state}, watched.states[state])
    if verdict := watched.verdict:
        gauges.add_verdict("verdict", labels, verdict.verdict, get_args(Outcome))
        if watched.configuration:
            gauges.add("baseline_ratio", labels, verdict.ratio)


def _add_values(gauges: _Gauges, labels: _Labels, watched: Watched) -> None:
    configuration = watched.configuration
    if configuration is None:
        return
    for name, series in configuration.metrics.items():
        metric = METRICS[name]
        gauges.add(metric.exported_name, labels, series.mean * metric.exported_factor)
    for _, result in watched.valid:
        if result.step_breakdown_s:
            for part, seconds in asdict(result.step_breakdown_s).items():
                gauges.add("step_part_seconds", {**labels, "part": part}, seconds, statistics.fmean)
    for series in configuration.measurements:
        measured = {
            "name": series.name,
            "detail": title_of("", series.labels).strip(),
            "unit": series.unit,
            "better": series.better,
            **{label: series.labels.get(label) for label in PLACE_LABELS},
        }
        gauges.add("measurement", {**labels, **measured}, series.mean, statistics.fmean)


def _add_nodes(gauges: _Gauges, labels: _Labels, watched: Watched) -> None:
    if watched.configuration and (throughput := watched.configuration.throughput):
        for node, speed in single_node_speeds(watched.valid, throughput.name).items():
            gauges.add("node_speed_ratio", {**labels, "node": node}, speed, min)
    for _, result in watched.valid:
        slow_counts = Counter(
            node for item in result.findings if item.check == DEVICE_SPEED for node in item.nodes
        )
        speeds: dict[str, list[float]] = {}
        for rank in result.ranks:
            if rank.speed is not None:
                speeds.setdefault(rank.host, []).append(rank.speed)
        for node in {*speeds, *slow_counts}:
            gauges.add("node_slow_ranks", {**labels, "node": node}, slow_counts[node])
        for node, of_ranks in speeds.items():
            gauges.add("node_speed_ratio", {**labels, "node": node}, min(of_ranks), min)
    for finding in watched.findings:
        for place in _places(finding):
            gauges.add("findings", {**labels, **place, "severity": finding.severity}, 1, sum)


def _places(finding: Finding) -> list[_Labels]:
    """Return labels for each part that a finding blames, leaving out its changing message."""
    kind = {"check": finding.check, "part": finding.part}
    if finding.switch:
        return [{**kind, "switch": finding.switch}]
    if finding.part == "link" and len(finding.nodes) == 2:
        return [{**kind, "node": min(finding.nodes), "peer": max(finding.nodes)}]
    return [{**kind, "node": node} for node in finding.nodes] or [kind]


def _part_of(fault: Fault) -> _Labels:
    """Return labels for the part that an acceptance blames. The whole cluster has no name."""
    finding, subject = fault.finding, fault.subject
    return {
        "check": finding.check,
        "kind": finding.kind,
        "part": finding.part,
        **dict(zip(("node", "peer"), subject.nodes, strict=False)),
        "switch": subject.name if subject.kind == "switch" else None,
        "unit": subject.path or (subject.unit if subject.nodes else None),
    }


def _add_standings(
    gauges: _Gauges,
    prefix: str,
    label: str,
    standings: Mapping[str, Standing],
    possible: Sequence[str],
) -> None:
    for name, standing in standings.items():
        gauges.add_verdict(f"{prefix}_verdict", {label: name}, standing.verdict, possible)
        gauges.add(f"{prefix}_timestamp_seconds", {label: name}, standing.finished_at)


def _as_utf8(value: object) -> str:
    """Return a label's text. Invalid UTF-8 is escaped, since it would make the file unreadable."""
    return "" if value is None else str(value).encode(errors="backslashreplace").decode()
