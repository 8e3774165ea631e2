"""Counting the rows that were used and skipped, and what was left out of them."""

from collections import Counter
from collections.abc import Iterable

from llmb_run.contract.dataset.files import FORMATS
from llmb_run.contract.dataset.rows import BadRow, Row

_REPORTED = 20


class RowCounts:
    """What became of a data set's rows. Its size does not grow with their number."""

    def __init__(self) -> None:
        self.used = 0
        self.skipped = 0
        # The first skipped rows, each with its place and the reason.
        self.faults: list[str] = []
        self._has_fields = False
        self._counts = Counter[str]()
        self._first_places: dict[str, str] = {}

    def use(self, row: Row, warnings: Iterable[str]) -> None:
        """Count a row that is learnt, and what was left out of it."""
        self.used += 1
        for warning in warnings:
            if warning not in self._counts and len(self._counts) >= _REPORTED:
                warning = "more is left out than can be listed"
            self._counts[warning] += 1
            self._first_places.setdefault(warning, row.where)

    def skip(self, row: Row, fault: BadRow) -> None:
        """Count a row that cannot be used."""
        self.skipped += 1
        self._has_fields = self._has_fields or isinstance(row.value, dict)
        if self.skipped <= _REPORTED:
            self.faults.append(f"{row.where}: {fault}")

    @property
    def warnings(self) -> list[str]:
        """Each thing that was left out, once, with its first place and its number of rows."""
        return [
            f"{self._first_places[text]}: {text} ({count:,} of {self.used:,} rows)"
            for text, count in self._counts.items()
        ]

    def why_none_is_usable(self) -> str:
        """Sentences for a data set of which no row was used."""
        if not self.skipped:
            return "It is empty."
        advice = "" if self._has_fields else f" Give {FORMATS}, with a name that ends accordingly."
        which = f"Of {self.skipped:,} rows, the first" if self.skipped > 1 else "Its only row"
        return f"{which} is {self.faults[0]}.{advice}"
