"""Comparing two candidates by pairs of trials that ran under the same conditions.

The two trials of a pair had the same nodes and software, and neither candidate ran there in
between. So a node, a driver or a slow week changes both rates and not their ratio.
"""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from llmb_run.contract.grouping import grouped
from llmb_run.report.statistics import MIN_NOISE, t_quantile

# An outlier or a trend is looked for among this many pairs or more.
_PAIRS_FOR_PATTERNS = 6
_MIN_OUTLIER = 1.02
# How often noise alone may pass for an outlier, for a changing level, and for a trend.
_OUTLIER_CHANCE = 0.0003
_LEVEL_CHANCE = 0.0005
_TREND_CHANCE = 0.05


@dataclass(frozen=True, eq=False)
class TrialSample:
    """A trial's rate, and what may have changed it apart from the candidate's settings."""

    job_id: str
    rate: float
    # Greater for a later trial.
    order: float
    nodes: frozenset[str]
    # What no candidate can choose, such as the driver.
    platform: Mapping[str, str] = field(default_factory=dict)
    # Libraries, variables and code. A candidate's settings may change these.
    software: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Pair:
    """A trial of each candidate, and what they had in common."""

    first: TrialSample
    second: TrialSample
    conditions: Hashable

    @property
    def ratio(self) -> float:
        return self.first.rate / self.second.rate


@dataclass(frozen=True)
class PairedRatio:
    """One candidate's rate over another's."""

    ratio: float
    # The 95% interval. None if the trials cannot tell the settings from their conditions.
    interval: tuple[float, float] | None
    pairs: list[Pair]
    # False if the pairs share only their software, so that the nodes count as noise.
    on_same_nodes: bool
    # One pair that is far from all the others, and so is not among them.
    outlier: Pair | None

    def exceeds(self, ratio: float) -> bool:
        """Whether the whole interval lies above this ratio."""
        return self.interval is not None and self.interval[0] > ratio


def compare(first: Sequence[TrialSample], second: Sequence[TrialSample]) -> PairedRatio:
    """Compare on the same nodes, unless the scheduler gave few trials the same ones."""
    names = _shared_software(first, second)
    pairs = _pairs(first, second, names, by_nodes=True)
    anywhere = _pairs(first, second, names, by_nodes=False)
    is_scattered = 2 * len(pairs) < len(anywhere)
    if is_scattered and (not pairs or _independent(anywhere) >= 2):
        pairs = anywhere
    if not pairs:
        return PairedRatio(_mean_rate(first) / _mean_rate(second), None, [], True, None)
    on_same_nodes = pairs is not anywhere
    outlier = _outlier(pairs)
    pairs = [pair for pair in pairs if pair is not outlier]
    ratio, interval = _estimate(pairs)
    return PairedRatio(ratio, interval, pairs, on_same_nodes, outlier)


def changed_conditions(samples: Sequence[TrialSample]) -> list[str]:
    """The names of what was not the same in all of one candidate's trials, apart from nodes."""
    facts = [{**sample.platform, **sample.software} for sample in samples]
    names = dict.fromkeys(name for each in facts for name in each)
    return [name for name in names if len({each.get(name) for each in facts}) > 1]


def _shared_software(first: Sequence[TrialSample], second: Sequence[TrialSample]) -> list[str]:
    """Leave out what the two never had in common, such as a swept variable or what it loads."""
    names = {name for sample in (*first, *second) for name in sample.software}
    return [
        name
        for name in names
        if {sample.software.get(name) for sample in first}
        & {sample.software.get(name) for sample in second}
    ]


def _pairs(
    first: Sequence[TrialSample],
    second: Sequence[TrialSample],
    software: Sequence[str],
    by_nodes: bool,
) -> list[Pair]:
    pairs = []
    unpaired: dict[Hashable, TrialSample] = {}
    for sample in sorted((*first, *second), key=lambda sample: sample.order):
        conditions = (
            sample.nodes if by_nodes else None,
            frozenset(sample.platform.items()),
            tuple(map(sample.software.get, software)),
        )
        earlier = unpaired.pop(conditions, None)
        if earlier is None or (earlier in first) == (sample in first):
            unpaired[conditions] = sample
        elif earlier in first:
            pairs.append(Pair(earlier, sample, conditions))
        else:
            pairs.append(Pair(sample, earlier, conditions))
    return pairs


def _independent(pairs: Sequence[Pair]) -> float:
    """How many pairs these are worth: a node's error repeats in each trial that it serves."""
    surplus: Counter[str] = Counter()
    unshared = 0
    for pair in pairs:
        surplus.update(pair.first.nodes - pair.second.nodes)
        surplus.subtract(pair.second.nodes - pair.first.nodes)
        unshared += len(pair.first.nodes ^ pair.second.nodes)
    if not any(surplus.values()):
        return len(pairs)
    if max(map(abs, surplus.values())) > len(pairs) / 2:
        return 1  # this node alone could make the lead
    # The nodes' share in the variance of the lead, over their share in the spread of the trials.
    return len(pairs) / max(sum(count**2 for count in surplus.values()) / unshared, 1)


def _outlier(pairs: Sequence[Pair]) -> Pair | None:
    """The pair whose ratio lies far outside what the others predict. Two such hide each other."""
    if len(pairs) < _PAIRS_FOR_PATTERNS:
        return None
    from scipy.special import stdtrit  # slow to import

    median = statistics.median(math.log(pair.ratio) for pair in pairs)
    farthest = max(pairs, key=lambda pair: abs(math.log(pair.ratio) - median))
    others = [math.log(pair.ratio) for pair in pairs if pair is not farthest]
    spread = math.sqrt(_variance(others) * (1 + 1 / len(others)))
    limit = stdtrit(len(others) - 1, 1 - _OUTLIER_CHANCE / 2) * spread
    distance = abs(math.log(farthest.ratio) - statistics.fmean(others))
    return farthest if distance > max(limit, math.log(_MIN_OUTLIER)) else None


def _estimate(pairs: Sequence[Pair]) -> tuple[float, tuple[float, float] | None]:
    """Welch's interval, once each block's own level is taken out of its rates.

    With a block for each pair, this is the paired t interval.
    """
    blocks = _blocks(pairs)
    levels = [_level(block) for block in blocks]
    scaled = [
        (pair.first.rate * (levels[0] / level), pair.second.rate * (levels[0] / level))
        for block, level in zip(blocks, levels, strict=True)
        for pair in block
    ]
    sides = list(zip(*scaled, strict=True))
    means = [statistics.fmean(side) for side in sides]
    ratio = means[0] / means[1]
    count = len(pairs)
    independent = _independent(pairs)
    if independent < 2:
        return ratio, None
    # Each further block's level costs one of the 2 (count - 1) degrees of freedom.
    share_left = 1 - (len(blocks) - 1) / (2 * count - 2)
    variances = [
        max(_variance(side) / mean**2 / share_left, MIN_NOISE**2)
        for side, mean in zip(sides, means, strict=True)
    ]
    dof = share_left * (independent - 1) * sum(variances) ** 2 / sum(each**2 for each in variances)
    factor = math.exp(t_quantile(dof) * math.sqrt(sum(variances) / independent))
    return ratio, (ratio / factor, ratio * factor)


def _blocks(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """The groups of pairs that ran at one level of speed."""
    in_order = sum(pair.first.order < pair.second.order for pair in pairs)
    if min(in_order, len(pairs) - in_order) < len(pairs) / 4:
        # A drift would pass for a lead of the side that runs first, so it must count as noise.
        return [list(pairs)]
    blocks = grouped(pairs, lambda pair: pair.conditions)
    is_steady = not (_level_varies(blocks) or any(map(_has_trend, blocks)))
    return blocks if is_steady else [[pair] for pair in pairs]


def _level_varies(blocks: Sequence[Sequence[Pair]]) -> bool:
    """Whether the level changes from pair to pair far more than the ratio does, by an F test."""
    count = sum(map(len, blocks))
    dof = count - len(blocks)
    if dof == 0:
        return False
    from scipy.special import fdtri  # slow to import

    between = sum(
        _variance([math.log(pair.first.rate * pair.second.rate) for pair in block])
        * (len(block) - 1)
        for block in blocks
        if len(block) > 1
    )
    within = _variance([math.log(pair.ratio) for block in blocks for pair in block])
    limit = float(fdtri(dof, count - 1, 1 - _LEVEL_CHANCE))
    return between / dof > limit * max(within, 2 * MIN_NOISE**2)


def _has_trend(block: Sequence[Pair]) -> bool:
    """This does not look at the ratios, so it makes no interval too narrow when it errs."""
    levels = [_level([pair]) for pair in block]
    if len(block) < _PAIRS_FOR_PATTERNS or len(set(levels)) == 1:
        return False
    from scipy.special import stdtrit  # slow to import

    dof = len(block) - 2
    limit = float(stdtrit(dof, 1 - _TREND_CHANCE / 2))
    return statistics.correlation(range(len(block)), levels) ** 2 > limit**2 / (limit**2 + dof)


def _level(block: Sequence[Pair]) -> float:
    return math.sqrt(
        statistics.geometric_mean(pair.first.rate * pair.second.rate for pair in block)
    )


def _mean_rate(samples: Sequence[TrialSample]) -> float:
    return statistics.fmean(sample.rate for sample in samples)


def _variance(values: Sequence[float]) -> float:
    """`statistics.variance` works in fractions, which is too slow for 200 candidates' pairs."""
    mean = statistics.fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)
