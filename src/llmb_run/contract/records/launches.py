"""launches.jsonl: when each attempt's job script began and ended.

The ranks cannot record this. They start late, and an attempt may die before they exist.
"""

from dataclasses import dataclass
from pathlib import Path

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import parse_json, read_stored_bytes
from llmb_run.contract.json_types import fits

LAUNCHES_FILE = "launches.jsonl"
# Tells the ranks when their script began. Their start event repeats it, which pairs the two.
LAUNCHED_AT = "LLMB_LAUNCHED_AT"


@dataclass(frozen=True)
class Launch:
    """One run of the job script, by the clock of its node."""

    job_id: str
    began: float
    # None while it runs, and if it was killed.
    ended: float | None = None


def read_launches(run_dir: Path) -> list[Launch] | None:
    """Return a run's launches in order, or None if their file is damaged."""
    try:
        lines = read_stored_bytes(run_dir / LAUNCHES_FILE).splitlines()
        stored = [parse_json(line) for line in lines]
    except FileNotFoundError:
        return []
    except (UserError, ValueError):
        return None
    if not fits(stored, list[Launch]):
        return None
    launches: list[Launch] = []
    for launch in (Launch(**fields) for fields in stored):
        if launch.ended is None:
            launches.append(launch)
        # A node that was cut off may end its script after the job has restarted elsewhere.
        elif launches and launches[-1].began == launch.began:
            launches[-1] = launch
    return launches
