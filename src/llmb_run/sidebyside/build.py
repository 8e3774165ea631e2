"""Puts several clusters' files side by side: their figures, ratios, costs and facts."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from llmb_run import __version__
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.grouping import grouped
from llmb_run.contract.text import first_few
from llmb_run.report.filters import Filter
from llmb_run.report.model import Statistic
from llmb_run.report.statistics import MIN_NOISE, Estimate, ratio_interval
from llmb_run.sidebyside.acceptances import LABEL as ACCEPTANCE
from llmb_run.sidebyside.model import ComparedCluster, ComparedFigure, FigureValue, SideBySide
from llmb_run.sidebyside.sources import ClusterFile, read_file, unique_names
from llmb_run.sidebyside.work import (
    COST,
    DoneWork,
    LikeWork,
    MeasuredFigure,
    rows_of,
    setting_differences,
)

_MAX_PRICE = 1e12
_MILLIONS_PER_HOUR = 3600 / 1e6


def compare_files(
    paths: Sequence[Path], prices: Sequence[float], chosen: Filter, warn: Warn
) -> SideBySide:
    """Compare archives and bundles. `prices` is empty, or has one for each file."""
    if len(paths) < 2:
        raise UserError("A side-by-side report needs at least two archives or bundles.")
    if prices and len(prices) != len(paths):
        raise UserError(
            f"--price has {len(prices)} price(s) for {len(paths)} files. Give one for each file, "
            "in the same order."
        )
    for price in prices:
        if not 0 < price <= _MAX_PRICE:
            raise UserError(
                f"--price takes a number above 0 and up to {_MAX_PRICE:g}, not {price:g}."
            )
    files = [
        read_file(number, path, prices[number] if prices else None, chosen, warn)
        for number, path in enumerate(paths)
    ]
    names = unique_names([file.cluster for file in files])
    files = [
        replace(file, cluster=_named(file, name, files[:number], names))
        for number, (file, name) in enumerate(zip(files, names, strict=True))
    ]
    rows = rows_of([file.work for file in files])
    rows.sort(key=lambda row: row[0][0].label == ACCEPTANCE)
    clusters = [file.cluster for file in files]
    return SideBySide(
        llmb_run=__version__,
        generated_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        clusters=clusters,
        figures=[
            figure
            for row, label in zip(rows, _labels(rows), strict=True)
            for figure in _WorkRow(row, files).figures(label)
        ],
        differing_facts=_differing_facts(clusters),
    )


def _labels(rows: Sequence[Sequence[LikeWork]]) -> Iterator[str]:
    """Name each row after its first work, and number the rows that would have the same name."""
    seen: Counter[str] = Counter()
    for row in rows:
        label = row[0][0].label
        seen[label] += 1
        yield label if seen[label] == 1 or label == ACCEPTANCE else f"{label} #{seen[label]}"


def _named(
    file: ClusterFile, name: str, earlier: Sequence[ClusterFile], names: Sequence[str]
) -> ComparedCluster:
    warnings = [
        f"Its file has some of the same runs as that of {other_name}."
        for other, other_name in zip(earlier, names, strict=False)
        if not other.ids.isdisjoint(file.ids)
    ]
    labels = [work.label for work in file.work if _lacks_tokens(work)]
    if labels and file.cluster.price is not None:
        warnings.append(f"No cost is given, as the logs count no tokens: {first_few(labels)}.")
    return replace(file.cluster, name=name, warnings=[*warnings, *file.cluster.warnings])


def _lacks_tokens(work: DoneWork) -> bool:
    return work.tokens_per_s is None and any(item.name == "samples_per_s" for item in work.figures)


def _differing_facts(clusters: Sequence[ComparedCluster]) -> list[str]:
    """An archive and a bundle record different facts, so a gap counts only within one kind."""
    names = []
    for name in dict.fromkeys(name for cluster in clusters for name in cluster.facts):
        kinds = {item.acceptance is None for item in clusters if name in item.facts}
        values = {item.facts.get(name) for item in clusters if (item.acceptance is None) in kinds}
        if len(values) > 1:
            names.append(name)
    return names


class _WorkRow:
    """One title's work on the clusters that did it. Only work in one group has a ratio."""

    def __init__(self, groups: Sequence[LikeWork], files: Sequence[ClusterFile]) -> None:
        self._files = files
        self._group_of = {work: group for group in groups for work in group}
        self._work = sorted(self._group_of, key=lambda work: work.cluster)

    def figures(self, label: str) -> Iterator[ComparedFigure]:
        measured = [(work, item) for work in self._work for item in self._figures_of(work)]
        for same in grouped(measured, lambda pair: _key(*pair)):
            by_cluster = {work.cluster: (work, item) for work, item in same}
            first = same[0][1]
            values = [
                self._value(*by_cluster[number], same)
                if number in by_cluster
                else FigureValue(cluster=file.cluster.name, why_no_ratio=self._absence(number))
                for number, file in enumerate(self._files)
            ]
            name = " / ".join(dict.fromkeys(item.name for _, item in same))
            yield ComparedFigure(
                work=label, name=name, unit=first.unit, better=first.better, values=values
            )

    def _figures_of(self, work: DoneWork) -> list[MeasuredFigure]:
        price, rate = self._files[work.cluster].cluster.price, work.tokens_per_s
        if price is None or rate is None or rate.mean <= 0:
            return work.figures
        cost = MeasuredFigure(COST, "", "lower", _cost(price, rate))
        return [*work.figures[:1], cost, *work.figures[1:]]

    def _value(
        self,
        work: DoneWork,
        figure: MeasuredFigure,
        same: Sequence[tuple[DoneWork, MeasuredFigure]],
    ) -> FigureValue:
        statistic = figure.statistic
        value = FigureValue(
            cluster=self._name(work),
            value=statistic.mean,
            ci95=statistic.ci95,
            runs=statistic.n,
            worst=figure.worst,
        )
        base_work, base = next(
            (other, item)
            for other, item in same
            if other is work
            or (
                other in self._group_of[work]
                and not work.differences(other)
                and not setting_differences(figure.method, item.method)
            )
        )
        first_work, first = same[0]
        if base_work is not first_work:
            found = work.differences(first_work) + setting_differences(figure.method, first.method)
            # With three clusters, two may each be like a third and be in different rows.
            reason = first_few(found, "; ") or "it is compared with other runs"
            value = replace(value, why_no_ratio=f"unlike {self._name(first_work)}: {reason}")
        if base_work is work:
            return value
        if base.statistic.mean <= 0 or statistic.mean < 0:
            return replace(value, why_no_ratio="a value is zero or negative")
        return replace(
            value,
            ratio=statistic.mean / base.statistic.mean,
            ratio_ci95=_interval(statistic, base.statistic),
            ratio_to=self._name(base_work),
            other_settings=work.other_settings(base_work),
        )

    def _absence(self, number: int) -> str:
        """Say why a cluster does not have a figure of this work."""
        file, first = self._files[number], self._work[0]
        if any(work.cluster == number for work in self._work):
            return "its runs did not measure this"
        if first.label == ACCEPTANCE and file.cluster.acceptance is None:
            return "its file is not a bundle"
        if jobs := [str(run.job_id) for run in file.without_result if run.identity == first.title]:
            return f"no valid result from job {first_few(jobs)}"
        similar = [work for work in file.work if work.family == first.family]
        if not similar:
            return "it has no run of this"
        differences = min((work.differences(first) for work in similar), key=len)
        if not differences:
            return "its runs of this are in another row"
        return f"its nearest run differs: {first_few(differences, '; ')}"

    def _name(self, work: DoneWork) -> str:
        return self._files[work.cluster].cluster.name


def _key(work: DoneWork, figure: MeasuredFigure) -> Hashable:
    """A check's name may have its device or path in it, and its row is about that check alone."""
    is_check = work.label == ACCEPTANCE and figure.name != COST
    return None if is_check else figure.name, figure.unit, figure.better


def _cost(price: float, rate: Statistic) -> Statistic:
    """Return the cost of a million tokens on a device that processes them at this rate."""
    per_second = price / _MILLIONS_PER_HOUR
    cost = per_second / rate.mean
    # If the rate's interval reaches zero, the cost's has no upper end.
    ci95 = None
    if rate.ci95 and rate.ci95[0] > 0:
        ci95 = per_second / rate.ci95[1], per_second / rate.ci95[0]
    stdev = None if rate.stdev is None else cost * rate.stdev / rate.mean
    return Statistic(cost, stdev, ci95, rate.n)


def _interval(ours: Statistic, base: Statistic) -> tuple[float, float] | None:
    """Return the ratio's interval, if both sides have repeats."""
    sides = [
        Estimate(side.mean, max(side.stdev / side.mean, MIN_NOISE), side.n)
        for side in (ours, base)
        if side.stdev is not None and side.mean > 0
    ]
    if len(sides) < 2:
        return None
    interval = ratio_interval(*sides)
    return interval if all(map(math.isfinite, interval)) else None
