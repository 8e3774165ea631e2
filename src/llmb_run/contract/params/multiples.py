"""Finding the valid numbers near a refused one, for a message."""

import math
from collections.abc import Sequence


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def nearest(value: int, valid: Sequence[int]) -> str:
    """The valid numbers on either side of `value`."""
    below = [number for number in valid if number < value]
    above = [number for number in valid if number > value]
    return " or ".join(map(str, below[-1:] + above[:1]))


def nearest_multiples(value: int, factor: int) -> str:
    """The positive multiples on either side of `value`."""
    below = value - value % factor
    return " or ".join(str(number) for number in (below, below + factor) if number > 0)
