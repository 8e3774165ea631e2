"""Telling a job's slow ranks from noise, by the same limits as the parts of a cluster."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llmb_run.topology.peers import MIN_TOLERANCE, Limit, limit_of

# CPU ranks share caches and cores with whatever runs beside them.
_MIN_CPU_TOLERANCE = 0.12
# The rounds for which a suspect must stay slow. A virtual machine's core can lose a fifth of its
# speed to a neighbour for several seconds.
_CONFIRMING_ROUNDS = 6
_CONFIRMING_CPU_ROUNDS = 24
# A rank is in a burst while its speed is below this share of the others'.
_BURST_BELOW = 0.75
_MIN_BURSTS = 4
_MIN_LOST_IN_BURSTS = 0.03
# Less than this could be one passing disturbance.
_MIN_SLOW_STEPS = 10
_MIN_SLOW_SECONDS = 5
# A slow rank must have lost this many times what the others typically did.
_TIMES_THE_OTHERS = 4


@dataclass(frozen=True)
class RankLimits:
    """How a job holds its ranks against each other."""

    on_cpu: bool
    # 0 draws it from the spread.
    fixed_tolerance: float = 0

    @property
    def least_tolerance(self) -> float:
        return self.fixed_tolerance or (_MIN_CPU_TOLERANCE if self.on_cpu else MIN_TOLERANCE)

    def of(self, speeds: Sequence[float]) -> Limit:
        return limit_of(speeds, self.least_tolerance, self.fixed_tolerance or None)

    def slow_among(self, speeds: Sequence[float]) -> set[int]:
        floor = self.of(speeds).floor
        return {rank for rank, speed in enumerate(speeds) if speed < floor}

    def confirm(
        self, suspects: set[int], measure_round: Callable[[], Sequence[float] | None]
    ) -> dict[int, float]:
        """The suspects that stay slow in new rounds of relative speeds, and their means in those.

        It stops measuring once all have recovered. A round of None calls it off, with none named.
        """
        wanted = _CONFIRMING_CPU_ROUNDS if self.on_cpu else _CONFIRMING_ROUNDS
        halfway = 1 - self.least_tolerance / 2
        rounds: list[Sequence[float]] = []
        means: list[float] = []
        while suspects and len(rounds) < wanted:
            if (measured := measure_round()) is None:
                return {}
            rounds.append(measured)
            means = [statistics.fmean(speeds) for speeds in zip(*rounds, strict=True)]
            # Good rounds are counted too, since one long pause could drag a mean down.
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
    # How long those steps took as a whole.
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
        self._tallies = [_RankTotals() for _ in range(ranks)]
        self._steps = 0

    def add_step(self, compute_s: Sequence[float], step_s: float) -> None:
        # The low median, so that of two ranks the faster is the reference.
        typical_s = statistics.median_low(compute_s)
        slow_above_s = typical_s / (1 - self._limits.least_tolerance)
        self._steps += 1
        for tally, seconds in zip(self._tallies, compute_s, strict=True):
            tally.compute_s += seconds
            if seconds > slow_above_s:
                tally.slow_steps += 1
                tally.slow_seconds += step_s
                tally.lost_s += seconds - typical_s
            is_in_burst = seconds > max(typical_s / _BURST_BELOW, slow_above_s)
            if is_in_burst:
                if not tally.is_in_burst:
                    tally.bursts += 1
                tally.burst_steps += 1
                tally.lost_in_bursts_s += seconds - typical_s
            tally.is_in_burst = is_in_burst

    def slow_ranks(self) -> dict[int, tuple[float, str]]:
        """By rank, its speed as a share of the others', and when it was slow."""
        tallies = self._tallies
        if not self._steps or not all(tally.compute_s for tally in tallies):
            return {}
        speeds = [1 / tally.compute_s for tally in tallies]
        limit = self._limits.of(speeds)
        usual_loss_s = statistics.median_low(tally.lost_s for tally in tallies)
        slow = {}
        for rank, tally in enumerate(tallies):
            if tally.lost_s < _TIMES_THE_OTHERS * usual_loss_s:
                continue
            has_lasted = (
                tally.slow_steps >= _MIN_SLOW_STEPS and tally.slow_seconds >= _MIN_SLOW_SECONDS
            )
            has_bursts = (
                tally.bursts >= _MIN_BURSTS
                and tally.burst_steps >= _MIN_SLOW_STEPS
                and tally.lost_in_bursts_s * limit.typical >= _MIN_LOST_IN_BURSTS
            )
            when = f"in {tally.slow_steps} of {self._steps} training steps"
            if has_bursts and 2 * tally.slow_steps < self._steps:
                slow[rank] = (speeds[rank] / limit.typical, f"{when}, in {tally.bursts} bursts")
            elif has_lasted and speeds[rank] < limit.floor:
                slow[rank] = (speeds[rank] / limit.typical, when)
        return slow
