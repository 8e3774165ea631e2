"""Finding where a series of nightly values moves gradually, and by how much each night.

The series is divided into pieces that are each flat or have one ramp. The division with the lowest
squared error wins, after a penalty for each step and a higher one for each ramp.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from llmb_run.report.statistics import MIN_NOISE
from llmb_run.watch.history.changes.noise import required_gain, share_of_noise
from llmb_run.watch.history.model import LASTING_NIGHTS, MIN_CHANGE

# A move that takes fewer nights than this is a step. It is still fitted as it is, since a longer
# ramp in its place would leave false steps beside it.
_MIN_RAMP_NIGHTS = 4
# A shorter piece is flat.
_MIN_SLOPED_PIECE = 6
# How much more than a step a ramp must explain, in variances, and the extra for each fitted end.
_RAMP_PENALTY = 3
_END_PENALTY = 3
# Divided by the ramp's length in nights, since noise can make a step look like a short ramp.
_SHORTNESS_PENALTY = 40
# Correlated noise also forms ramps. So a ramp that does not replace a step must be many standard
# deviations high, or fewer if it is large in absolute terms. For a long ramp, less is large.
_CLEAR_DEVIATIONS = 12
_LARGE_DEVIATIONS = 4
_LARGE = 0.06
_LARGE_IF_LONG = 0.045
_LONG_NIGHTS = 24
_REFINEMENTS = 2
# How many candidate starts of a long last piece are kept, which keeps a long history fast.
_MAX_STARTS = 8


class _Piece(NamedTuple):
    """The values from `start` up to `end`: flat until `first`, and again from `last`."""

    start: int
    end: int
    first: int
    last: int
    # The change per day between `first` and `last`.
    slope: float
    height: float
    # A step within the piece.
    step: int | None
    # The sum of the squared errors.
    error: float

    @property
    def has_ramp(self) -> bool:
        return self.last > self.first

    @property
    def direction(self) -> int:
        return (self.slope > 0) - (self.slope < 0)

    @property
    def moves(self) -> int:
        """The number of its ramps and steps, including the step at its start."""
        return (self.start > 0) + self.has_ramp + (self.step is not None)

    @property
    def places(self) -> list[int]:
        """Its bounds, its corners, and the places halfway between those."""
        corners = sorted({self.start, self.first, self.last, self.step or self.start, self.end})
        halfway = [(a + b) // 2 for a, b in itertools.pairwise(corners)]
        return [*corners, *halfway] if self.has_ramp else corners

    @property
    def ramp_penalty(self) -> float:
        if not self.has_ramp:
            return 0
        ends = (self.first > self.start) + (self.last < self.end - 1)
        return _RAMP_PENALTY + _END_PENALTY * ends + _SHORTNESS_PENALTY / (self.last - self.first)


class Drift(NamedTuple):
    """The gradual part of a series. Each list has an entry for each of its values."""

    # How far it has moved since the start.
    offsets: list[float]
    # 1 if it is rising, -1 if it is falling, and otherwise 0.
    directions: list[int]

    @classmethod
    def none(cls, count: int) -> "Drift":
        return cls([0.0] * count, [0] * count)

    def removed_from(self, values: Sequence[float]) -> list[float]:
        return [value - offset for value, offset in zip(values, self.offsets, strict=True)]

    def shifted(self, start: int, shift: float) -> "Drift":
        later = [offset + shift for offset in self.offsets[start:]]
        return Drift(self.offsets[:start] + later, self.directions)


class _Division(NamedTuple):
    pieces: list[_Piece]
    # The standard deviation around them, without the worst night.
    noise: float
    # How much a step must lower the sum of squares.
    penalty: float


def find_drift(
    days: Sequence[int],
    values: Sequence[float],
    kept: Sequence[int],
    proposed: Sequence[int],
    confirmed: Sequence[int],
    limit: float,
) -> Drift:
    """Return the drift of a series, estimated from the values at the `kept` positions.

    The `proposed` cuts, and those that were `confirmed` as steps, are positions among the kept.
    """
    if not proposed:
        return Drift.none(len(values))
    fitter = _Fitter([days[at] for at in kept], [values[at] for at in kept])
    bounds = {0, *proposed, *confirmed, len(kept)}
    division = fitter.division(bounds, limit)
    # A series that bends has no cut to propose there, so the ramps propose places of their own.
    for _ in range(_REFINEMENTS):
        if any(piece.has_ramp for piece in division.pieces):
            bounds.update(*(piece.places for piece in division.pieces))
            division = fitter.division(bounds, limit)
    changes, directions = Drift.none(len(values))
    # A ramp that reaches the edge of its piece goes on to the next value, or the series' end.
    position_of = {-1: 0, **dict(enumerate(kept)), len(kept): len(values) - 1}
    ramps = []
    for ramp in _real_ramps(division, confirmed):
        first = position_of[ramp.first - (ramp.first == ramp.start)]
        last = position_of[ramp.last + (ramp.last == ramp.end - 1)]
        if last - first >= _MIN_RAMP_NIGHTS:
            ramps.append(ramp)
            for at in range(first + 1, last + 1):
                changes[at] = ramp.slope * (days[at] - days[at - 1])
                directions[at] = ramp.direction
    # Two ramps that are fitted apart never meet exactly, and a small gap is not a step.
    for left, right in itertools.pairwise(ramps):
        if left.end == right.start:
            between = changes[kept[left.end - 1] + 1 : kept[right.start] + 1]
            gap = fitter.level(right, right.start) - fitter.level(left, left.end - 1) - sum(between)
            if gap**2 < division.penalty * _gap_variance(left, right):
                changes[kept[right.start]] += gap
    return Drift(list(itertools.accumulate(changes)), directions)


def _real_ramps(division: _Division, confirmed: Sequence[int]) -> Iterator[_Piece]:
    """Yield the significant ramps. Neighbours with the same direction are judged as one."""
    for _, group in itertools.groupby(division.pieces, lambda piece: piece.direction):
        alike = list(group)
        height = abs(sum(piece.height for piece in alike))
        is_long = alike[-1].last - alike[0].first >= _LONG_NIGHTS
        is_large = height >= (_LARGE_IF_LONG if is_long else _LARGE)
        deviations = _LARGE_DEVIATIONS if is_large else _CLEAR_DEVIATIONS
        replaces_step = any(alike[0].start < cut < alike[-1].end for cut in confirmed)
        if height >= MIN_CHANGE and (replaces_step or height >= deviations * division.noise):
            yield from alike


def _gap_variance(left: _Piece, right: _Piece) -> float:
    """Return the variance of the gap between two ramps, in variances of one value.

    The end of a fitted line is as certain as the mean of a quarter of its values.
    """
    sides = [
        (left.end - left.last, left.last - left.first),
        (right.first - right.start + 1, right.last - right.first),
    ]
    # Where the two meet is uncertain too, which adds about as much again.
    return 2 * sum(1 / (flat + max(sloped - 3, 0) / 4) for flat, sloped in sides)


class _Fitter:
    """Fits pieces by least squares, from running sums."""

    def __init__(self, days: Sequence[int], values: Sequence[float]) -> None:
        self._x = x = [day - days[0] for day in days]
        self._y = y = [value - values[0] for value in values]
        self._sum_x = [0, *itertools.accumulate(x)]
        self._sum_xx = [0, *itertools.accumulate(a * a for a in x)]
        self._sum_y = [0.0, *itertools.accumulate(y)]
        self._sum_yy = [0.0, *itertools.accumulate(b * b for b in y)]
        self._sum_xy = [0.0, *itertools.accumulate(a * b for a, b in zip(x, y, strict=True))]
        self._choices = cache(lambda start, end: list(self._fits(start, end)))

    def division(self, bounds: set[int], limit: float) -> _Division:
        """Return the best pieces that start and end at some of these bounds.

        The penalties depend on the noise, which depends on the pieces. So they start low, and
        rise until they are consistent with the resulting pieces.
        """
        variance = MIN_NOISE**2
        penalty = limit * variance
        while True:
            pieces = self._cheapest(sorted(bounds), penalty, variance)
            residuals = [value for piece in pieces for value in self._residuals(piece)]
            dof = len(residuals) - 1 - sum(piece.moves for piece in pieces)
            needed = required_gain(residuals, dof, limit) * share_of_noise(residuals)
            if needed <= penalty or not any(piece.has_ramp for piece in pieces):
                squares = sorted(value * value for value in residuals)
                return _Division(pieces, math.sqrt(sum(squares[:-1]) / (dof - 1)), penalty)
            # A fit of too many pieces has few degrees of freedom, and overestimates the penalty.
            penalty = min(needed, 2 * penalty)
            variance = penalty / (dof * math.expm1(limit / dof))

    def level(self, piece: _Piece, position: int) -> float:
        """Return the piece's fitted value at a position in it."""
        return self._y[position] - list(self._residuals(piece))[position - piece.start]

    def _cheapest(self, bounds: Sequence[int], penalty: float, variance: float) -> list[_Piece]:
        """Find the best pieces by optimal partitioning, dropping starts that fall far behind."""
        best: dict[int, tuple[float, list[_Piece]]] = {0: (0, [])}
        for end in bounds[1:]:
            costs = {
                piece: cost + piece.error + piece.moves * penalty + piece.ramp_penalty * variance
                for start, (cost, _) in best.items()
                for piece in self._choices(start, end)
            }
            if not costs:
                continue
            ranked = sorted(costs, key=costs.__getitem__)
            last = ranked[0]
            pieces = [*best[last.start][1], last]
            starts = (piece.start for piece in ranked if costs[piece] < costs[last] + 3 * penalty)
            candidates = list(dict.fromkeys(starts))[:_MAX_STARTS]
            candidates += [start for start in best if end - start < _MIN_SLOPED_PIECE]
            best = {start: best[start] for start in best if start in candidates}
            best[end] = (costs[last], pieces)
        return pieces

    def _fits(self, start: int, end: int) -> Iterator[_Piece]:
        """Yield fits of a span: flat, a line and the best ramp, with and without a step."""
        if end - start >= LASTING_NIGHTS:
            yield self._fit(start, end, start, start, None)
        if end - start < _MIN_SLOPED_PIECE:
            return
        line = self._fit(start, end, start, end - 1, None)
        ramp = self._with_best_ends(line)
        yield from (line, ramp)
        if end - start >= 2 * _MIN_SLOPED_PIECE:
            for step in {self._best_step(line), self._best_step(ramp)}:
                stepped = self._fit(start, end, start, end - 1, step)
                yield from (stepped, self._with_best_ends(stepped))

    def _with_best_ends(self, piece: _Piece) -> _Piece:
        """Move the ramp's ends while that lowers the error, in ever smaller strides."""
        start, end = piece.start, piece.end
        stride = (end - start) // 3
        while stride:
            nearby = [
                self._fit(start, end, first, last, piece.step)
                for first in (piece.first, piece.first - stride, piece.first + stride)
                for last in (piece.last, piece.last - stride, piece.last + stride)
                if start <= first < last - 1 < end - 1
            ]
            best = min(nearby, key=lambda fit: fit.error)
            if best.error >= piece.error:
                stride //= 2
            piece = best
        return piece

    def _best_step(self, piece: _Piece) -> int:
        """Return the position where a piece's residuals jump most."""
        sums = [0.0, *itertools.accumulate(self._residuals(piece))]
        count = piece.end - piece.start

        def jump(at: int) -> float:
            return abs(sums[at + LASTING_NIGHTS] - 2 * sums[at] + sums[at - LASTING_NIGHTS])

        return piece.start + max(range(LASTING_NIGHTS, count - LASTING_NIGHTS + 1), key=jump)

    def _fit(self, start: int, end: int, first: int, last: int, step: int | None) -> _Piece:
        """Regress the values on their days, clamped to those of `first` and `last`."""
        low, high = self._x[first], self._x[last]
        sum_x, sum_y = self._sum_x, self._sum_y
        xx = xy = yy = 0.0
        for a, b in _sides(start, end, step):
            i = min(max(first, a), b)
            j = min(max(last, a), b)
            x = low * (i - a) + sum_x[j] - sum_x[i] + high * (b - j)
            y = sum_y[b] - sum_y[a]
            xx += low * low * (i - a) + self._sum_xx[j] - self._sum_xx[i] + high * high * (b - j)
            xx -= x * x / (b - a)
            xy += low * (sum_y[i] - sum_y[a]) + high * (sum_y[b] - sum_y[j])
            xy += self._sum_xy[j] - self._sum_xy[i] - x * y / (b - a)
            yy += self._sum_yy[b] - self._sum_yy[a] - y * y / (b - a)
        slope = xy / xx if last > first else 0
        error = max(yy - slope * xy, 0)
        return _Piece(start, end, first, last, slope, slope * (high - low), step, error)

    def _residuals(self, piece: _Piece) -> Iterator[float]:
        low, high = self._x[piece.first], self._x[piece.last]
        for a, b in _sides(piece.start, piece.end, piece.step):
            rest = [
                y - piece.slope * min(max(x, low), high)
                for x, y in zip(self._x[a:b], self._y[a:b], strict=True)
            ]
            mean = sum(rest) / len(rest)
            yield from (value - mean for value in rest)


def _sides(start: int, end: int, step: int | None) -> list[tuple[int, int]]:
    return [(start, end)] if step is None else [(start, step), (step, end)]
