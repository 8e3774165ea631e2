"""What `doctor` finds."""

from dataclasses import dataclass

OK, WARN, FAIL = "ok", "warn", "fail"


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    detail: str
    fix: str | None = None
    # The fault is the cluster's, not the user's.
    system: bool = False


def check(name: str, is_good: object, good: str, bad: str, fix: str, status: str = FAIL) -> Check:
    return Check(name, OK, good) if is_good else Check(name, status, bad, fix)
