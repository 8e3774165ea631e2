"""Separates a job's slow ranks from noise, with the same limits as for a cluster's parts."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llmb_run.topology.peers import MIN_TOLERANCE, Limit, limit_of, typical_of

# CPU ranks share caches and cores with other processes.
_MIN_CPU_TOLERANCE = 0.12
# The rounds for which a suspect must stay slow. A virtual machine's core can lose a fifth of its
# speed to a neighbour for several seconds.
_CONFIRMING_ROUNDS = 6
_CONFIRMING_CPU_ROUNDS = 24
# A rank is in a burst while its speed is below this share of the others'.
_BURST_SPEED_SHARE = 0.75
_MIN_BURSTS = 4
_MIN_LOST_IN_BURSTS = 0.03
# Anything shorter could be a one-off disturbance.
_MIN_SLOW_STEPS = 10
_MIN_SLOW_SECONDS = 5
# A slow rank must have lost this many times as much time as healthy ranks typically did.
_MIN_LOSS_RATIO = 4


@dataclass(frozen=True)
class RankLimits:
    """The rules for comparing a job's ranks with each other."""

    on_cpu: bool
    # 0 derives the tolerance from the spread.
    fixed_tolerance: float = 0

    @property
    def min_tolerance(self) -> float:
        return self.fixed_tolerance or (_MIN_CPU_TOLERANCE if self.on_cpu else MIN_TOLERANCE)

    def of(self, speeds: Sequence[float]) -> Limit:
        return limit_of(speeds, self.min_tolerance, self.fixed_tolerance or None)

    def typical(self, speeds: Sequence[float]) -> float:
        return typical_of(speeds, self.min_tolerance, self.fixed_tolerance or None)

    def slow_among(self, speeds: Sequence[float]) -> set[int]:
        floor = self.of(speeds).floor
        return {rank for rank, speed in enumerate(speeds) if speed < floor}

    def confirm(
        self, suspects: set[int], measure_round: Callable[[], Sequence[float] | None]
    ) -> dict[int, float]:
        """Measure more rounds, and return the mean relative speed of each suspect still slow.

        Stops early once all have recovered. If a round returns None, no rank is reported.
        """
        wanted = _CONFIRMING_CPU_ROUNDS if self.on_cpu else _CONFIRMING_ROUNDS
        halfway = 1 - self.min_tolerance / 2
        rounds: list[Sequence[float]] = []
        means: list[float] = []
        while suspects and len(rounds) < wanted:
            if (measured := measure_round()) is None:
                return {}
            rounds.append(measured)
            means = [statistics.fmean(speeds) for speeds in zip(*rounds, strict=True)]
            # Also count good rounds, since one long pause could drag a mean down.
            suspects = {
                rank
                for rank in suspects
                if means[rank] < halfway
                and sum(speeds[rank] >= halfway for speeds in rounds) <= wanted // 6
            }
        if not suspects:
            return {}
        return {rank: means[rank] for rank in suspects & self.slow_among(means)}


@dataclass
class _RankTotals:
    """One rank's compute over the steps so far."""

    compute_s: float = 0
    slow_steps: int = 0
    # The total duration of the slow steps.
    slow_seconds: float = 0
    bursts: int = 0
    burst_steps: int = 0
    is_in_burst: bool = False
    lost_s: float = 0
    lost_in_bursts_s: float = 0


class ComputeTimes:
    """Adds up each rank's own compute time, over steps in which all ranks had the same work."""

    def __init__(self, ranks: int, limits: RankLimits) -> None:
        self._limits = limits
        self._totals = [_RankTotals() for _ in range(ranks)]
        self._steps = 0

    def add_step(self, compute_s: Sequence[float], step_s: float) -> None:
        if not all(compute_s):  # a clock that showed no time gives no speed to compare
            return
        typical_s = 1 / self._limits.typical([1 / seconds for seconds in compute_s])
        slow_above_s = typical_s / (1 - self._limits.min_tolerance)
        burst_above_s = max(typical_s / _BURST_SPEED_SHARE, slow_above_s)
        self._steps += 1
        for totals, seconds in zip(self._totals, compute_s, strict=True):
            totals.compute_s += seconds
            if seconds > slow_above_s:
                totals.slow_steps += 1
                totals.slow_seconds += step_s
                totals.lost_s += seconds - typical_s
            is_in_burst = seconds > burst_above_s
            if is_in_burst:
                if not totals.is_in_burst:
                    totals.bursts += 1
                totals.burst_steps += 1
                totals.lost_in_bursts_s += seconds - typical_s
            totals.is_in_burst = is_in_burst

    def slow_ranks(self) -> dict[int, tuple[float, str]]:
        """Return, for each slow rank, its relative speed and a description of when it was slow."""
        all_totals = self._totals
        if not self._steps:
            return {}
        speeds = [1 / totals.compute_s for totals in all_totals]
        limit = self._limits.of(speeds)
        usual_loss_s = statistics.median_low(
            totals.lost_s
            for totals, speed in zip(all_totals, speeds, strict=True)
            if speed >= limit.floor
        )
        slow = {}
        for rank, totals in enumerate(all_totals):
            if totals.lost_s < _MIN_LOSS_RATIO * usual_loss_s:
                continue
            has_lasted = (
                totals.slow_steps >= _MIN_SLOW_STEPS and totals.slow_seconds >= _MIN_SLOW_SECONDS
            )
            has_bursts = (
                totals.bursts >= _MIN_BURSTS
                and totals.burst_steps >= _MIN_SLOW_STEPS
                and totals.lost_in_bursts_s * limit.typical >= _MIN_LOST_IN_BURSTS
            )
            when = f"in {totals.slow_steps} of {self._steps} training steps"
            if has_bursts and 2 * totals.slow_steps < self._steps:
                slow[rank] = (speeds[rank] / limit.typical, f"{when}, in {totals.bursts} bursts")
            elif has_lasted and speeds[rank] < limit.floor:
                slow[rank] = (speeds[rank] / limit.typical, when)
        return slow
