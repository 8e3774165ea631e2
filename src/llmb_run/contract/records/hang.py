"""How a job tells the launcher which nodes have hung.

It prints a marked line of JSON to its log. An event would not do: only rank 0 records events, and
rank 0 may be the one that has hung.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from llmb_run.contract.files import parse_json, to_json
from llmb_run.contract.json_types import fits

_MARK = "LLMB_HANG "


@dataclass(frozen=True)
class Hang:
    """A hang that the ranks' watchdog has traced to some of the ranks."""

    reason: str
    # The nodes of those ranks.
    nodes: list[str]

    def as_line(self) -> str:
        return _MARK + to_json(self)

    @classmethod
    def find(cls, lines: Iterable[str]) -> "Hang | None":
        """Return the first hang that these lines of a log report."""
        for line in lines:
            if _MARK not in line:
                continue
            try:
                fields = parse_json(line.partition(_MARK)[2].encode())
            except ValueError:  # another rank's output has run into it
                continue
            if fits(fields, cls):
                return cls(**fields)
        return None
