"""Where `report` and `compare` get their runs and their baseline."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from llmb_run.cli.context import load_cluster
from llmb_run.cli.output import warn
from llmb_run.config.models import validate
from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json
from llmb_run.launch.tracking import current_runs
from llmb_run.results.baseline import Baseline, read_baseline
from llmb_run.results.compare import compare
from llmb_run.results.filters import Filter
from llmb_run.results.report import IDENTITY, build_report, label
from llmb_run.runs.run import Run

Archive = Annotated[
    Path | None, Argument(metavar="[ARCHIVE]", help="A .tar.zst to read in place of this install.")
]
Threshold = Annotated[
    float,
    Option(
        "--threshold", min=0.01, max=10, metavar="RATIO", help="The share of the baseline to reach."
    ),
]


@contextmanager
def runs_of(archive: Path | None) -> Iterator[list[Run]]:
    if archive is None:
        yield current_runs(load_cluster(), warn)
        return
    from llmb_run.results.archive import read_archive

    with tempfile.TemporaryDirectory() as scratch:
        yield read_archive(archive.expanduser(), Path(scratch), warn)


def verdicts_of(runs: Sequence[Run], path: Path, threshold: float, chosen: Filter) -> list[Json]:
    if path.suffix.lower() == ".zst":
        with runs_of(path) as earlier:
            report = build_report(earlier)
        if not report["configurations"]:
            raise UserError(f"{path} holds no valid run, so it cannot be a baseline.")
        baseline = validate(Baseline, report, path)
    else:
        baseline = read_baseline(path.expanduser())
    kept = [r for r in baseline.configurations if chosen.admits(*(getattr(r, n) for n in IDENTITY))]
    if not kept:
        raise UserError(f"The filters leave no configuration of {path}. Loosen them.")
    verdicts, others = compare(
        runs, baseline.model_copy(update={"configurations": kept}), threshold
    )
    for entry in others:
        warn(f"Not judged, as the baseline has no such work: {label(entry)}")
    return verdicts
