"""Compares two candidates using pairs of trials that ran under the same conditions.

The two trials of a pair had the same nodes and software, and neither candidate ran there in
between. A slow node, a new driver or a slow week then changes both rates, but not their ratio.
"""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from llmb_run.contract.grouping import grouped
from llmb_run.report.statistics import MIN_NOISE, t_quantile

# The number of pairs needed to test for an outlier or a trend.
_PAIRS_FOR_PATTERNS = 6
_MIN_OUTLIER = 1.02
# The false-positive rates of the tests for an outlier, a changing level and a trend.
_OUTLIER_CHANCE = 0.0003
_LEVEL_CHANCE = 0.0005
_TREND_CHANCE = 0.05


@dataclass(frozen=True, eq=False)
class TrialSample:
    """A trial's rate, and the conditions other than its settings that may have affected it."""

    job_id: str
    rate: float
    # Greater for a later trial.
    order: float
    nodes: frozenset[str]
    # What a candidate's settings cannot change, such as the driver.
    platform: Mapping[str, str] = field(default_factory=dict)
    # Libraries, variables and code. A candidate's settings may change these.
    software: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Pair:
    """A trial of each candidate, and the conditions that they shared."""

    first: TrialSample
    second: TrialSample
    conditions: Hashable

    @property
    def ratio(self) -> float:
        return self.first.rate / self.second.rate


@dataclass(frozen=True)
class PairedRatio:
    """One candidate's rate divided by another's."""

    ratio: float
    # The 95% interval. None if the effect of the settings cannot be separated from the conditions.
    interval: tuple[float, float] | None
    pairs: list[Pair]
    # False if the pairs share only their software, so that the nodes count as noise.
    on_same_nodes: bool
    # A pair whose ratio is far from all the others. It is left out of `pairs`.
    outlier: Pair | None

    def exceeds(self, ratio: float) -> bool:
        """Whether the whole interval is above this ratio."""
        return self.interval is not None and self.interval[0] > ratio


def compare(first: Sequence[TrialSample], second: Sequence[TrialSample]) -> PairedRatio:
    """Compare trials on the same nodes, or on any nodes if too few trials shared them."""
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
    """Return the conditions, other than nodes, that varied among one candidate's trials."""
    facts = [{**sample.platform, **sample.software} for sample in samples]
    names = dict.fromkeys(name for each in facts for name in each)
    return [name for name in names if len({each.get(name) for each in facts}) > 1]


def _shared_software(first: Sequence[TrialSample], second: Sequence[TrialSample]) -> list[str]:
    """Return the software to pair on, without what always differs, such as a swept variable."""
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
    """Return the effective number of pairs. A node's bias repeats in every trial that uses it."""
    surplus: Counter[str] = Counter()
    unshared = 0
    for pair in pairs:
        surplus.update(pair.first.nodes - pair.second.nodes)
        surplus.subtract(pair.second.nodes - pair.first.nodes)
        unshared += len(pair.first.nodes ^ pair.second.nodes)
    if not any(surplus.values()):
        return len(pairs)
    if max(map(abs, surplus.values())) > len(pairs) / 2:
        return 1  # this node alone could explain the lead
    # The divisor is the nodes' share of the lead's variance over their share of the trials'.
    return len(pairs) / max(sum(count**2 for count in surplus.values()) / unshared, 1)


def _outlier(pairs: Sequence[Pair]) -> Pair | None:
    """Return the pair whose ratio is far from the others, if any. Two outliers mask each other."""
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
    """Return the ratio and Welch's interval, after scaling all blocks to the same level of speed.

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
    """Group the pairs into blocks that ran at the same level of speed."""
    in_order = sum(pair.first.order < pair.second.order for pair in pairs)
    if min(in_order, len(pairs) - in_order) < len(pairs) / 4:
        # Drift would look like a lead for the side that usually runs first, so count it as noise.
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
    """Whether speed drifts over time. It ignores the ratios, so a mistake narrows no interval."""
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
    """Return the sample variance. `statistics.variance` is too slow for 200 candidates' pairs."""
    mean = statistics.fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)
