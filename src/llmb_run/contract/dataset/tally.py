"""Counting the rows that were used and skipped, and what was left out of them."""

from collections import Counter
from collections.abc import Iterable

from llmb_run.contract.dataset.files import FORMATS
from llmb_run.contract.dataset.rows import BadRow, Row

_REPORTED = 20


class RowCounts:
    """Counts of a data set's used and skipped rows. Its size does not grow with their number."""

    def __init__(self) -> None:
        self.used = 0
        self.skipped = 0
        # The first skipped rows, each with its location and the reason.
        self.faults: list[str] = []
        self._has_fields = False
        self._counts = Counter[str]()
        self._first_places: dict[str, str] = {}

    def use(self, row: Row, warnings: Iterable[str]) -> None:
        """Count a row that is trained on, and its warnings."""
        self.used += 1
        for warning in warnings:
            if warning not in self._counts and len(self._counts) >= _REPORTED:
                warning = "other warnings, too many to list"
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
        """Each distinct warning, with its first location and its number of rows."""
        return [
            f"{self._first_places[text]}: {text} ({count:,} of {self.used:,} rows)"
            for text, count in self._counts.items()
        ]

    def why_none_is_usable(self) -> str:
        """Return an explanation for a data set that has no usable row."""
        if not self.skipped:
            return "It is empty."
        advice = "" if self._has_fields else f" Give {FORMATS}, with the matching file extension."
        which = f"The first of its {self.skipped:,} rows" if self.skipped > 1 else "Its only row"
        return f"{which} is {self.faults[0]}.{advice}"
