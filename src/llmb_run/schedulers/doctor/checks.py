"""The outcome of one of `doctor`'s checks."""

import shutil
from dataclasses import dataclass

from llmb_run.contract.errors import ProblemWithFix
from llmb_run.contract.files import Json

OK = "ok"
WARN = "warn"
FAIL = "fail"


@dataclass(frozen=True)
class DoctorCheck:
    """One check's name and outcome, with a fix unless it is OK."""

    name: str
    status: str
    detail: str
    fix: str | None = None
    # The problem is with the cluster, and not with the user's settings.
    system: bool = False

    def to_json(self) -> Json:
        return {"name": self.name, "status": self.status, "detail": self.detail, "fix": self.fix}


def check(
    name: str, passed: bool, good: str, bad: str, fix: str, severity: str = FAIL
) -> DoctorCheck:
    """Report the text `good` if the check passed, and otherwise `bad` with its fix."""
    if passed:
        return DoctorCheck(name, OK, good)
    return DoctorCheck(name, severity, bad, fix)


def program_check(name: str, program: str, fix: str) -> DoctorCheck:
    """Check that a program is on this machine's PATH."""
    path = shutil.which(program)
    return check(name, bool(path), good=str(path), bad=f"{program} is not on the PATH", fix=fix)


def problem_check(name: str, problem: str, general_fix: str, severity: str = FAIL) -> DoctorCheck:
    """Report an error message, with `general_fix` unless it carries a fix of its own."""
    if isinstance(problem, ProblemWithFix):
        return DoctorCheck(name, severity, problem.detail, problem.fix)
    return DoctorCheck(name, severity, problem, general_fix)
