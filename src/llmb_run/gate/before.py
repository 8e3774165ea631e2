"""A baseline's figures in the report's types, to be shown beside the current ones."""

from collections.abc import Sequence

from llmb_run.gate.baseline import Reference, ReferenceValue
from llmb_run.report.model import BaselineEntry, Series, Statistic
from llmb_run.report.setups import with_qualifiers


def entries_of(references: Sequence[Reference]) -> list[BaselineEntry]:
    """One entry for each reference. A measurement with no unit or direction is left out."""
    setups = with_qualifiers([reference.setup for reference in references])
    return [
        BaselineEntry(
            workload=setup.workload,
            model_size=setup.model_size,
            dtype=setup.dtype,
            scale=setup.scale,
            overrides=setup.overrides,
            env=setup.env,
            resources=setup.resources,
            qualifiers=setup.qualifiers,
            run_count=len(reference.run_ids),
            metrics={name: _statistic(item) for name, item in reference.metrics.items()},
            measurements=[
                Series(
                    **vars(_statistic(item)),
                    name=item.name,
                    unit=item.unit,
                    better=item.better,
                    labels=item.labels,
                    judged=item.judged,
                    in_latest_run=item.in_latest_run,
                )
                for item in reference.measurements
                if item.unit is not None and item.better is not None
            ],
        )
        for reference, setup in zip(references, setups, strict=True)
    ]


def _statistic(figure: ReferenceValue) -> Statistic:
    return Statistic(figure.mean, figure.stdev, figure.ci95, figure.n)
