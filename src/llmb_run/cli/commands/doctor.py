"""`llmb-run doctor`."""

import typer

from llmb_run.cli import options
from llmb_run.cli.output import coloured, print_json, print_out
from llmb_run.launch.checks import FAIL, WARN
from llmb_run.planning.selection import parse_names
from llmb_run.site.doctor import examine


def doctor(workload: options.Workload = None, as_json: options.AsJson = False) -> None:
    """Check the config, the scheduler, the nodes and the models, before any job waits for them."""
    checks = []
    for found in examine(parse_names(workload)):
        checks.append(found)
        if not as_json:
            print_out(f"{coloured(found.status, 6)}{found.name:<13}{found.detail}")
            if found.fix:
                print_out(f"{'':<19}Fix: {found.fix}")
    failures = [each for each in checks if each.status == FAIL]
    if as_json:
        print_json([{k: v for k, v in vars(each).items() if k != "system"} for each in checks])
    else:
        print_out(
            f"\n{len(failures)} failure(s), {sum(each.status == WARN for each in checks)} "
            "warning(s)."
        )
    raise typer.Exit(max((2 if each.system else 1 for each in failures), default=0))
