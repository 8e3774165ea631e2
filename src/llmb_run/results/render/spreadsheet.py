"""A report as CSV: a row for each configuration, and for each invalid run."""

import csv
import io
import re
from collections.abc import Sequence

from llmb_run.results.model import METRICS, Configuration, JobFinding, LeftOutRun, Report, Setup
from llmb_run.results.render.tables import overviews

_Cell = str | float | None
_Row = dict[str, _Cell]
_COLUMNS = [
    *("workload", "model_size", "dtype", "scale", "gpu_type", "configuration", "valid", "runs"),
    *(
        f"{metric}_{part}"
        for metric in METRICS
        for part in ("mean", "stdev", "ci95_low", "ci95_high")
    ),
    *("scaling_efficiency", "job_ids", "outliers", "slow_nodes", "stand_ins", "reason", "findings"),
]


def as_csv(report: Report) -> str:
    """The fixed columns come first, and then three for each measurement."""
    rows = [*map(_configuration_row, report.configurations), *map(_invalid_row, report.invalid)]
    columns = list(dict.fromkeys([*_COLUMNS, *(column for row in rows for column in row)]))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_inert, columns))
    for row in rows:
        writer.writerow(_inert(row.get(column)) for column in columns)
    return text.getvalue()


def _setup_cells(setup: Setup) -> _Row:
    return {
        "workload": setup.workload,
        "model_size": setup.model_size,
        "dtype": setup.dtype,
        "scale": setup.scale,
        "gpu_type": setup.gpu_type,
        "configuration": setup.label,
    }


def _configuration_row(configuration: Configuration) -> _Row:
    row = _setup_cells(configuration) | {
        "valid": True,
        "runs": len(configuration.run_ids),
        "scaling_efficiency": configuration.scaling_efficiency,
        "job_ids": "; ".join(map(str, configuration.job_ids)),
        "outliers": "; ".join(map(str, configuration.outliers)),
        "slow_nodes": "; ".join(configuration.slow_nodes),
        "stand_ins": "; ".join(configuration.stand_ins),
        "findings": _described(configuration.findings),
    }
    for metric in METRICS:
        if statistic := configuration.statistic(metric):
            row[f"{metric}_mean"] = statistic.mean
            row[f"{metric}_stdev"] = statistic.stdev
            if statistic.ci95:
                row[f"{metric}_ci95_low"], row[f"{metric}_ci95_high"] = statistic.ci95
    for overview in overviews(configuration):
        name = f"{overview.title} ({overview.worst.unit})"
        row[f"{name} median"] = overview.median
        row[f"{name} worst"] = overview.worst.mean
        row[f"{name} worst on"] = overview.worst_place
    return row


def _invalid_row(run: LeftOutRun) -> _Row:
    cells: _Row = {"valid": False, "runs": 1, "job_ids": run.job_id, "reason": run.reason}
    return _setup_cells(run) | cells | {"findings": _described(run.findings)}


def _described(findings: Sequence[JobFinding]) -> str:
    return " ".join(finding.describe(finding.job_id) for finding in findings)


def _inert(cell: _Cell) -> _Cell:
    """A spreadsheet runs a cell that starts like a formula."""
    if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell):
        return f"'{cell}"
    return cell
