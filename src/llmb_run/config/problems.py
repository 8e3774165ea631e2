"""An error message whose fix is also available separately, for `doctor` to show."""


class ProblemWithFix(str):
    """A string of the form "DETAIL. FIX", which can be used like any other message."""

    detail: str
    fix: str

    def __new__(cls, detail: str, fix: str) -> "ProblemWithFix":
        problem = super().__new__(cls, f"{detail.removesuffix('.')}. {fix}")
        problem.detail = detail
        problem.fix = fix
        return problem

    def __reduce__(self) -> tuple[type["ProblemWithFix"], tuple[str, str]]:
        # An error that contains one may be copied, or sent to another process.
        return ProblemWithFix, (self.detail, self.fix)
