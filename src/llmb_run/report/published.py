"""The figures that NVIDIA publishes, beside those of its recipes' runs."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from llmb_run.contract.grouping import grouped
from llmb_run.recipes.published.matching import PublishedFigure, is_training_recipe, nearest_row
from llmb_run.report.model import Report
from llmb_run.runs.run import Run


def with_published(report: Report, runs: Sequence[Run]) -> Report:
    """Add a figure for each recipe's configuration, or several if its runs had other settings."""
    by_id = {run.record.id: run for run in runs if is_training_recipe(run)}
    figures = []
    for configuration in report.configurations:
        own = [by_id[name] for name in configuration.run_ids if name in by_id]
        figures += [_figure(configuration.label, alike) for alike in grouped(own, nearest_row)]
    return replace(report, published=figures)


def _figure(label: str, runs: Sequence[Run]) -> PublishedFigure:
    nearest = nearest_row(runs[0])
    rates = [rate for run in runs if run.result and (rate := run.result.tflops_per_device)]
    measured = fmean(rates) if rates else None
    ratio = None
    if measured and nearest.row and nearest.is_match:
        ratio = measured / nearest.row.tflops_per_device
    return PublishedFigure(
        configuration=label,
        job_ids=[run.record.job_id for run in runs],
        tflops_per_device=measured,
        row=nearest.row,
        differences=list(nearest.differences),
        ratio=ratio,
    )
