"""A report as CSV: a row for each configuration, and for each invalid run."""

import csv
import io
import re
from collections.abc import Sequence

from llmb_run.render.tables import left_out_reason, overviews
from llmb_run.report.model import (
    METRICS,
    BaselineEntry,
    Configuration,
    JobFinding,
    LeftOutRun,
    Metric,
    Report,
    RunRequest,
    Setup,
    Statistic,
    Verdict,
)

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
    *("step_data_s", "step_compute_s", "step_communication_s", "step_optimizer_s", "bound_by"),
]


def as_csv(report: Report, verdicts: Sequence[Verdict]) -> str:
    """The fixed columns come first, and then three for each measurement.

    Against a baseline, `period` tells the runs after it from its own figures and the verdicts.
    """
    rows = [*map(_configuration_row, report.configurations), *map(_invalid_row, report.invalid)]
    if verdicts:
        rows = [{"period": "after"} | row for row in rows]
        rows += [*map(_baseline_row, report.before), *map(_verdict_row, verdicts)]
    columns = list(dict.fromkeys([*_COLUMNS, *(column for row in rows for column in row)]))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(inert, columns))
    for row in rows:
        writer.writerow(inert(row.get(column)) for column in columns)
    return text.getvalue()


def _setup_cells(request: RunRequest) -> _Row:
    return {
        "workload": request.workload,
        "model_size": request.model_size,
        "dtype": request.dtype,
        "scale": request.scale,
        "gpu_type": request.gpu_type if isinstance(request, Setup) else None,
        "configuration": request.label,
    }


def _configuration_row(configuration: Configuration) -> _Row:
    row: _Row = {
        **_setup_cells(configuration),
        "valid": True,
        "runs": len(configuration.run_ids),
        "scaling_efficiency": configuration.scaling_efficiency,
        "job_ids": "; ".join(map(str, configuration.job_ids)),
        "outliers": "; ".join(map(str, configuration.outliers)),
        "slow_nodes": "; ".join(configuration.slow_nodes),
        "stand_ins": "; ".join(configuration.stand_ins),
        "findings": _described(configuration.findings),
        "bound_by": configuration.bound_by,
    }
    if breakdown := configuration.step_breakdown_s:
        row |= {f"step_{part}_s": seconds for part, seconds in vars(breakdown).items()}
    for metric in METRICS:
        if statistic := configuration.statistic(metric):
            row |= _metric_cells(metric, statistic)
    return row | _measurement_cells(configuration)


def _baseline_row(entry: BaselineEntry) -> _Row:
    row: _Row = {**_setup_cells(entry), "period": "before", "runs": entry.run_count}
    for metric, statistic in entry.metrics.items():
        row |= _metric_cells(metric, statistic)
    return row | _measurement_cells(entry)


def _verdict_row(verdict: Verdict) -> _Row:
    return {
        **_setup_cells(verdict),
        "period": "verdict",
        "verdict": verdict.verdict,
        "metric": verdict.metric,
        "ratio": verdict.ratio,
        "reason": verdict.reason,
        "job_ids": "; ".join(map(str, verdict.job_ids)),
    }


def _metric_cells(metric: Metric, statistic: Statistic) -> _Row:
    row: _Row = {f"{metric}_mean": statistic.mean, f"{metric}_stdev": statistic.stdev}
    if statistic.ci95:
        row[f"{metric}_ci95_low"], row[f"{metric}_ci95_high"] = statistic.ci95
    return row


def _measurement_cells(configuration: Configuration | BaselineEntry) -> _Row:
    row: _Row = {}
    for overview in overviews(configuration):
        name = f"{overview.title} ({overview.worst.unit})"
        row[f"{name} median"] = overview.median
        row[f"{name} worst"] = overview.worst.mean
        row[f"{name} worst on"] = overview.worst_place
    return row


def _invalid_row(run: LeftOutRun) -> _Row:
    cells: _Row = {"valid": False, "runs": 1, "job_ids": run.job_id, "reason": left_out_reason(run)}
    return _setup_cells(run) | cells | {"findings": _described(run.findings)}


def _described(findings: Sequence[JobFinding]) -> str:
    sentences = []
    for finding in findings:
        sentences.append(finding.describe(finding.job_id))
        if finding.retested_by:
            sentences.append(f"It passed when retested in job {finding.retested_by}.")
    return " ".join(sentences)


def inert(cell: _Cell) -> _Cell:
    """A spreadsheet runs a cell that starts like a formula."""
    if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell):
        return f"'{cell}"
    return cell
