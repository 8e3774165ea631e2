"""Finding valid numbers close to an invalid one, to suggest in a message."""

import math
from collections.abc import Sequence


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def nearest(value: int, valid: Sequence[int]) -> str:
    """Return the valid numbers just below and above `value`, joined by "or"."""
    below = [number for number in valid if number < value]
    above = [number for number in valid if number > value]
    return " or ".join(map(str, below[-1:] + above[:1]))


def nearest_multiples(value: int, factor: int) -> str:
    """Return the positive multiples just below and above `value`, joined by "or"."""
    below = value - value % factor
    return " or ".join(str(number) for number in (below, below + factor) if number > 0)
