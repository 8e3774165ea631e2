"""What changed from one night to the next: settings, variables, versions and nodes."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from llmb_run.contract.kinds.registry import core_default
from llmb_run.topology.hostlist import compress
from llmb_run.watch.history.model import LASTING_NIGHTS, Difference, DifferenceKind
from llmb_run.watch.history.samples import Conditions, Nightly

NODES_IN_USE = "nodes"
# The nodes that were slow or flagged, by night.
SlowNodes = dict[str, set[str]]
# Facts are compared only with those from the same source, which rebuilt or failed runs may lack.
_Facts = dict[tuple[str, DifferenceKind], dict[str, str]]
# The nights on each side of a change whose nodes are compared.
_NODE_NIGHTS = 5


def differences_of(line: Nightly) -> list[Difference]:
    """Return every change along a line, except in values that change on most nights."""
    found: list[Difference] = []
    known: _Facts = {}
    previous: list[Conditions] = []
    for night, samples in line.items():
        conditions = list(dict.fromkeys(sample.conditions for sample in samples))
        if conditions == previous:
            continue
        previous = conditions
        facts = _facts_of_night(conditions)
        # A job variable is in both the record and the result, but is listed once.
        changed = {(item.kind, item.name): item for item in _compared(night, known, facts)}
        found += changed.values()
        known |= facts
    counts = Counter(item.name for item in found)
    max_count = max(len(line) / 2, LASTING_NIGHTS + 1)
    return [item for item in found if counts[item.name] <= max_count]


def node_differences(
    line: Nightly, slow: SlowNodes, before: Sequence[str], after: Sequence[str]
) -> Iterator[Difference]:
    """Yield how the nodes used before a change differ from those used after it."""

    def used_on(night: str) -> set[str]:
        return {node for sample in line[night] for node in sample.run.nodes}

    def mostly_slow(nights: Sequence[str]) -> set[str]:
        counts = Counter(
            node for night in nights for node in used_on(night) & slow.get(night, set())
        )
        return {node for node, count in counts.items() if count > len(nights) / 2}

    def difference(name: str, old: set[str], new: set[str]) -> Iterator[Difference]:
        if old != new:
            yield Difference(after[0], "nodes", name, compress(old) or None, compress(new) or None)

    old = [used_on(night) for night in before[-_NODE_NIGHTS:]]
    new = [used_on(night) for night in after[:_NODE_NIGHTS]]
    if all([*old, *new]):  # some outside recipes do not say where they ran
        # A node counts only if it was used on every night of one side and none of the other.
        left = set.intersection(*old) - set.union(*new)
        joined = set.intersection(*new) - set.union(*old)
        yield from difference(NODES_IN_USE, left, joined)
    yield from difference(
        "slow nodes", mostly_slow(before[-LASTING_NIGHTS:]), mostly_slow(after[:LASTING_NIGHTS])
    )


def _compared(night: str, before: _Facts, after: _Facts) -> Iterator[Difference]:
    for (source, kind), new in after.items():
        old = before.get((source, kind), new)
        for name in sorted({*old, *new}):
            # A run that does not record a parameter used its default.
            default = core_default(name) if source == "params" else None
            unset = None if default is None else str(default)
            if old.get(name, unset) != new.get(name, unset):
                yield Difference(night, kind, name, old.get(name, unset), new.get(name, unset))


def _facts_of_night(conditions: Sequence[Conditions]) -> _Facts:
    """Merge a night's facts. If its runs disagree, as during an upgrade, list every value."""
    values: dict[tuple[str, DifferenceKind], dict[str, set[str]]] = {}
    for source, facts in itertools.chain.from_iterable(_facts(item).items() for item in conditions):
        of_source = values.setdefault(source, {})
        for name, value in facts.items():
            of_source.setdefault(name, set()).add(value)
    return {
        source: {name: " | ".join(sorted(seen)) for name, seen in facts.items()}
        for source, facts in values.items()
    }


def _facts(conditions: Conditions) -> _Facts:
    setup = conditions.setup
    facts: _Facts = {}
    if conditions.kind is not None:
        facts["result", "version"] = conditions.versions
        facts["result", "variable"] = conditions.environment
        facts["result", "setting"] = conditions.kind
    facts["record", "variable"] = setup.env
    for source, settings in (("params", setup.params), ("resources", setup.resources)):
        if settings is not None:
            facts[source, "setting"] = {
                name: str(value) for name, value in settings.items() if value is not None
            }
    return facts
