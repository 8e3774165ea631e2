"""`llmb-run doctor`."""

import typer

from llmb_run.cli import options
from llmb_run.cli.terminal.output import coloured, print_json, print_out
from llmb_run.contract.errors import SystemFailure, UserError
from llmb_run.planning.selection import parse_names
from llmb_run.schedulers.doctor.checks import FAIL, WARN, DoctorCheck
from llmb_run.site.doctor.examine import examine

_STATUS_WIDTH = 6
_NAME_WIDTH = 13


def doctor(workload: options.Workload = None, as_json: options.AsJson = False) -> None:
    """Check the config, scheduler, nodes and model access.

    Run this first, to find problems before a job waits in the queue. It checks what `accept`
    needs, and the workloads that the config singles out. With -w, it checks those workloads.
    """
    checks = []
    for check in examine(parse_names(workload)):
        checks.append(check)
        if not as_json:
            _print_check(check)
    failures = [check for check in checks if check.status == FAIL]
    warnings = [check for check in checks if check.status == WARN]
    if as_json:
        print_json([check.to_json() for check in checks])
    else:
        print_out(f"\n{len(failures)} failure(s), {len(warnings)} warning(s).")
    if any(failure.system for failure in failures):
        raise typer.Exit(SystemFailure.exit_code)
    if failures:
        raise typer.Exit(UserError.exit_code)


def _print_check(check: DoctorCheck) -> None:
    print_out(f"{coloured(check.status, _STATUS_WIDTH)}{check.name:<{_NAME_WIDTH}}{check.detail}")
    if check.fix:
        print_out(" " * (_STATUS_WIDTH + _NAME_WIDTH) + f"Fix: {check.fix}")
