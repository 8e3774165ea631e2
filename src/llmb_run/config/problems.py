"""An error message that keeps its fix apart, for `doctor` to show in a field of its own."""


class ProblemWithFix(str):
    """Reads as "DETAIL. FIX", so it can go wherever a message can."""

    detail: str
    fix: str

    def __new__(cls, detail: str, fix: str) -> "ProblemWithFix":
        problem = super().__new__(cls, f"{detail.removesuffix('.')}. {fix}")
        problem.detail = detail
        problem.fix = fix
        return problem

    def __reduce__(self) -> tuple[type["ProblemWithFix"], tuple[str, str]]:
        # An error that holds one may be copied, or sent to another process.
        return ProblemWithFix, (self.detail, self.fix)
