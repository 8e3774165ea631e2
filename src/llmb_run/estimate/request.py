"""The flags of `estimate` that do not select jobs."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal

from llmb_run.contract.errors import UserError

# Failures for each node and day, on the less reliable of the two clusters in arXiv 2410.21680.
DEFAULT_FAILURE_RATE = 0.0065
_EXPONENTS = {"": 0, "K": 3, "M": 6, "B": 9, "G": 9, "T": 12}
_COUNT = re.compile(r"(\d{1,30}(?:\.\d{0,30})?(?:E[-+]?\d{1,2})?) ?([KMBGT]?)", re.ASCII)
_WITH_COMMAS = re.compile(r"\d{1,3}(,\d{3})+")
_MAX_TOKENS = 10**18
_MAX_NUMBER = 1e9


@dataclass(frozen=True)
class Goal:
    """What to train, at what price, and on how reliable a cluster."""

    tokens: int
    # For one device-hour.
    price: float | None
    # Failures for each node and day.
    failure_rate: float
    # For outside recipes whose logs count only sequences.
    seq_len: int | None

    @classmethod
    def parse(
        cls, tokens: str | float, price: float | None, failure_rate: float, seq_len: int | None
    ) -> "Goal":
        for flag, value in (("--price", price), ("--failure-rate", failure_rate)):
            if value is not None and not 0 <= value <= _MAX_NUMBER:
                raise UserError(f"{flag} takes a number from 0 to {_MAX_NUMBER:g}, not {value:g}.")
        if seq_len is not None and seq_len > _MAX_NUMBER:
            raise UserError(f"--seq-len takes a number up to {_MAX_NUMBER:g}.")
        return cls(parse_tokens(str(tokens)), price, failure_rate, seq_len)


def parse_tokens(text: str) -> int:
    """Return the count in `1T`, `300B`, `1.5e12` or `76,800`."""
    plain = text.strip().upper().replace("_", "")
    if _WITH_COMMAS.fullmatch(plain):
        plain = plain.replace(",", "")
    found = _COUNT.fullmatch(plain)
    count = Decimal(found[1]).scaleb(_EXPONENTS[found[2]]) if found else 0
    if not 1 <= count <= _MAX_TOKENS:
        raise UserError(
            f"--tokens takes one count from 1 to 1e18, such as 20M, 300B, 1T or 1.5e12, not "
            f"'{text}'."
        )
    return math.ceil(count)
