"""A report's CSV: a row for each configuration, and for each invalid run."""

from collections.abc import Sequence

from llmb_run.render.document import Cell, Sheet
from llmb_run.report.documents.tables import Summary, left_out_reason, overviews
from llmb_run.report.metrics import METRICS
from llmb_run.report.model import Configuration, JobFinding, LeftOutRun, Report, RunRequest, Setup

_Row = dict[str, Cell]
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


def report_sheet(report: Report) -> Sheet:
    rows = [*map(_configuration_row, report.configurations), *map(_invalid_row, report.invalid)]
    return Sheet(_COLUMNS, rows)


def setup_cells(request: RunRequest) -> _Row:
    return {
        "workload": request.workload,
        "model_size": request.model_size,
        "dtype": request.dtype,
        "scale": request.scale,
        "gpu_type": request.gpu_type if isinstance(request, Setup) else None,
        "configuration": request.label,
    }


def value_cells(summary: Summary) -> _Row:
    """Return the cells of the named metrics, and three more for each other measurement."""
    row: _Row = {}
    for name, statistic in summary.metrics.items():
        row |= {f"{name}_mean": statistic.mean, f"{name}_stdev": statistic.stdev}
        if statistic.ci95:
            row[f"{name}_ci95_low"], row[f"{name}_ci95_high"] = statistic.ci95
    for overview in overviews(summary):
        name = f"{overview.title} ({overview.worst.unit})"
        row[f"{name} median"] = overview.median
        row[f"{name} worst"] = overview.worst.mean
        row[f"{name} worst on"] = overview.worst_place
    return row


def _configuration_row(configuration: Configuration) -> _Row:
    row: _Row = {
        **setup_cells(configuration),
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
    return row | value_cells(configuration)


def _invalid_row(run: LeftOutRun) -> _Row:
    cells: _Row = {"valid": False, "runs": 1, "job_ids": run.job_id, "reason": left_out_reason(run)}
    return setup_cells(run) | cells | {"findings": _described(run.findings)}


def _described(findings: Sequence[JobFinding]) -> str:
    sentences = []
    for finding in findings:
        sentences.append(finding.describe(finding.job_id))
        if finding.retested_by:
            sentences.append(f"It passed when retested in job {finding.retested_by}.")
    return " ".join(sentences)
