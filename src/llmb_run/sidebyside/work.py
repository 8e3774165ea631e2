"""A piece of work that one cluster has done, and when two clusters have done the same."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from llmb_run.contract.kinds.registry import core_default
from llmb_run.contract.records.measurement import Better
from llmb_run.gate.baseline import comparable
from llmb_run.report.model import Params, Statistic

COST = "cost_per_million_tokens"
# Logged rates are rounded, and padding changes a little with the layout.
_FLOPS_TOLERANCE = 0.03
_UNSET = "unset"


@dataclass(frozen=True)
class MeasuredFigure:
    """One figure of a piece of work."""

    name: str
    unit: str
    better: Better
    statistic: Statistic
    worst: float | None = None
    # Settings that change this figure's work, and no other figure's.
    method: Params = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, eq=False)
class DoneWork:
    """A configuration of an archive, or a check of an acceptance."""

    cluster: int
    label: str
    # Work of one family can be described by its differences, and work of one title shares a row.
    family: Hashable
    title: Hashable
    # The main one first.
    figures: list[MeasuredFigure]
    # What was computed. Any difference withholds the ratio.
    task: Params
    # How the same computation was fitted to the devices. The planner or the recipe does that
    # differently for other hardware, and what it gains is part of what a buyer gets. So a
    # difference withholds the ratio only if a person asked for it.
    layout: Params = field(default_factory=dict)
    asked_for: frozenset[str] = frozenset()
    # What belongs to the cluster, such as NCCL's variables and the path of a file system.
    site: Params = field(default_factory=dict)
    # What its jobs asked of the scheduler. None if that was not recorded.
    resources: Params | None = None
    # Whether a parameter that it lacks had the bundled trainer's default.
    has_core_defaults: bool = False
    # For each token or sample. It shows a change of the model that no setting does.
    flops: float | None = None
    # For one device, if the work processes tokens.
    tokens_per_s: Statistic | None = None

    def differences(self, other: "DoneWork") -> list[str]:
        """Return what makes it other work than `other`. Empty if the two may have a ratio."""
        asked_for = self.asked_for | other.asked_for
        ours, theirs = self.task | self.layout, other.task | other.layout
        names = [
            name
            for name in self._differing(ours, theirs, other)
            if name in asked_for or name in self.task or name in other.task
        ]
        texts = [self._describe(name, ours, theirs, other) for name in names]
        if texts or not (self.flops and other.flops):
            return texts
        if math.isclose(self.flops, other.flops, rel_tol=_FLOPS_TOLERANCE):
            return []
        return [f"{self.flops / other.flops:.0%} of the FLOPs for each token"]

    def other_settings(self, other: "DoneWork") -> list[str]:
        """Return the differences from the same work on another cluster."""
        names = self._differing(self.layout, other.layout, other)
        texts = [self._describe(name, self.layout, other.layout, other) for name in names]
        if self.resources is not None and other.resources is not None:
            texts += setting_differences(self.resources, other.resources)
        return texts + setting_differences(self.site, other.site)

    def _differing(self, ours: Params, theirs: Params, other: "DoneWork") -> list[str]:
        names = []
        for name in dict.fromkeys([*theirs, *ours]):
            values = self._value(ours, name), other._value(theirs, name)
            # One release may record a setting that another does not know.
            is_known = _UNSET not in values or name in self.asked_for | other.asked_for
            if is_known and not _is_same(*values):
                names.append(name)
        return names

    def _describe(self, name: str, ours: Params, theirs: Params, other: "DoneWork") -> str:
        return f"{name} {self._value(ours, name)}, not {other._value(theirs, name)}"

    def _value(self, settings: Params, name: str) -> object:
        if name in settings:
            return settings[name]
        default = core_default(name) if self.has_core_defaults else None
        return _UNSET if default is None else default


def setting_differences(ours: Mapping[str, object], theirs: Mapping[str, object]) -> list[str]:
    return [
        f"{name} {ours.get(name, _UNSET)}, not {theirs.get(name, _UNSET)}"
        for name in dict.fromkeys([*theirs, *ours])
        if not _is_same(ours.get(name, _UNSET), theirs.get(name, _UNSET))
    ]


def _is_same(first: object, second: object) -> bool:
    """Text must agree exactly, since it may be a path. A number or a switch may be spelled."""
    if isinstance(first, str) and isinstance(second, str):
        return first == second
    return comparable(first) == comparable(second)


# The same work, on as many clusters as did it, in their order.
LikeWork = list[DoneWork]


def rows_of(by_cluster: Sequence[Sequence[DoneWork]]) -> list[list[LikeWork]]:
    """Arrange all the work in rows, each with at most one piece from each cluster.

    The same work is put together first. Unlike work then shares a row if it has the same title.
    """
    groups: dict[Hashable, list[LikeWork]] = {}
    for own in by_cluster:
        _join(own, groups)
    rows: list[list[LikeWork]] = []
    for same_title in groups.values():
        of_title: list[list[LikeWork]] = []
        for group in same_title:
            free = [row for row in of_title if _clusters(row).isdisjoint(_clusters([group]))]
            if free:
                min(free, key=lambda row: len(group[0].differences(row[0][0]))).append(group)
            else:
                of_title.append([group])
        rows += of_title
    return rows


def _join(own: Sequence[DoneWork], groups: dict[Hashable, list[LikeWork]]) -> None:
    """Add one cluster's work to the groups, the pairs with the most settings in common first."""
    pairs = [
        (work, group)
        for work in own
        for group in groups.get(work.title, ())
        if not work.differences(group[0])
    ]
    joined = set()
    for work, group in sorted(pairs, key=lambda pair: len(pair[0].other_settings(pair[1][0]))):
        if work not in joined and group[-1].cluster != work.cluster:
            group.append(work)
            joined.add(work)
    for work in own:
        if work not in joined:
            groups.setdefault(work.title, []).append([work])


def _clusters(row: Sequence[LikeWork]) -> set[int]:
    return {work.cluster for group in row for work in group}
