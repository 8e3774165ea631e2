"""Pairing a configuration's measurements with those of a baseline."""

from collections.abc import Iterator, Sequence

from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import Labels, title_of
from llmb_run.gate.baseline import MeasurementReference, Reference, comparable
from llmb_run.report.model import Configuration, Series

# Labels as text, since a hand-written baseline may quote a number.
_LabelSet = frozenset[tuple[str, str]]


def indexes_of(reference: Reference) -> list["ReferenceIndex"]:
    """Index a reference's measured and hand-written values separately, so that both are judged."""
    by_hand = []
    measured = []
    for item in reference.measurements:
        if reference.is_hand_written or item.is_hand_written:
            by_hand.append(item)
        elif not item.judged and reference.is_edited(item):
            measured.append(item.model_copy(update={"judged": True}))
        else:
            measured.append(item)
    return [ReferenceIndex(measured, reference.nodes), ReferenceIndex(by_hand, None)]


class ReferenceIndex:
    """Finds the references of a measurement among those of thousands of devices.

    `nodes` are those that the references were measured on, or None if they were written by hand.
    """

    def __init__(self, items: Sequence[MeasurementReference], nodes: Sequence[str] | None) -> None:
        self._items = items
        self._nodes = nodes or []
        self._is_hand_written = nodes is None
        self._by_labels: dict[tuple[str, _LabelSet], list[MeasurementReference]] = {}
        # For each name, the sets of labels that its references give.
        self._label_names: dict[str, set[frozenset[str]]] = {}
        for item in items:
            name = item.name.lower()
            self._by_labels.setdefault((name, _as_set(item.labels)), []).append(item)
            self._label_names.setdefault(name, set()).add(frozenset(map(str.lower, item.labels)))
        self._medians = {_title(group[0]): _median(group) for group in grouped(items, _title)}

    def matching(self, series: Series) -> list[MeasurementReference]:
        """Return the references that match most labels. A new node gets the baseline's median."""
        found = list(self._covering(series))
        if not found:
            median = self._medians.get(_title(series))
            return [median] if median and not self._is_hand_written else []
        most = max(len(item.labels) for item in found)
        closest = [item for item in found if len(item.labels) == most]
        # The baseline may have it in several units, if the check changed while it was made.
        same_unit = [
            item for item in closest if (item.unit, item.better) == (series.unit, series.better)
        ]
        return same_unit or closest

    def not_measured(self, current: Configuration) -> list[MeasurementReference]:
        """Return the references that the latest run should have measured but did not."""
        measured = [series for series in current.measurements if series.in_latest_run]
        expected = [item for item in self._items if item.judged and item.in_latest_run]
        if self._is_hand_written:
            covered = {id(item) for series in measured for item in self._covering(series)}
            return [item for item in expected if id(item) not in covered]
        titles = set(map(_title, measured))
        places = {(_kind(series), series.labels.get("node")) for series in measured}
        missing = []
        for group in grouped(expected, _kind):
            if _title(group[0]) not in titles:
                missing.append(group[0])
                continue
            for item in self._for_nodes(group, current.nodes):
                if (_kind(item), item.labels.get("node")) not in places:
                    missing.append(item)
        return missing

    def _for_nodes(
        self, group: Sequence[MeasurementReference], nodes: Sequence[str]
    ) -> Iterator[MeasurementReference]:
        """Yield what a job should measure on these nodes, which may differ from the baseline's."""
        by_node = {item.labels.get("node"): item for item in group}
        if None in by_node:
            yield by_node[None]
        every_node_had_it = all(node in by_node for node in self._nodes)
        for node in nodes:
            if node in by_node:
                yield by_node[node]
            elif every_node_had_it and self._nodes:
                labels = {**group[0].labels, "node": node}
                labels.pop("peer", None)
                yield group[0].model_copy(update={"labels": labels})

    def _covering(self, series: Series) -> Iterator[MeasurementReference]:
        for names in self._label_names.get(series.name.lower(), ()):
            labels = frozenset(pair for pair in _as_set(series.labels) if pair[0] in names)
            if len(labels) == len(names):
                yield from self._by_labels.get((series.name.lower(), labels), ())


def _title(item: Series | MeasurementReference) -> str:
    return title_of(item.name, item.labels)


def _kind(item: Series | MeasurementReference) -> tuple[str, str]:
    """Return what was measured on which device. Peers are ignored, since they vary by job."""
    return _title(item), str(item.labels.get("device"))


def _as_set(labels: Labels) -> _LabelSet:
    return frozenset((name.lower(), comparable(value)) for name, value in labels.items())


def _median(references: Sequence[MeasurementReference]) -> MeasurementReference:
    """Return the median. Of two middle values it takes the better, in case one node is slow."""
    best_first = sorted(references, key=lambda item: item.mean)
    if references[0].better == "higher":
        best_first.reverse()
    return best_first[(len(best_first) - 1) // 2]
