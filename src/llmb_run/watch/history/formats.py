"""The formats in which a history can be stored."""

import csv
import io
import json
from dataclasses import fields
from typing import Literal

from llmb_run.contract.records.result import StepBreakdown
from llmb_run.render.spreadsheet import inert
from llmb_run.report.model import METRICS
from llmb_run.watch.history.model import History, RunRow

HistoryFormat = Literal["json", "csv", "html"]
FORMAT_BY_SUFFIX: dict[str, HistoryFormat] = {
    ".json": "json",
    ".csv": "csv",
    ".html": "html",
    ".htm": "html",
}
_RUN_COLUMNS = (
    *("night", "submitted_at", "configuration", "workload", "model_size", "dtype", "scale"),
    *("job_id", "run_id", "batch", "tag", "state", "outcome", "reason"),
)
_PART_COLUMNS = tuple(f"{part.name}_s" for part in fields(StepBreakdown))


def render_history(form: HistoryFormat, history: History) -> str:
    """The history as the text of a file."""
    if form == "html":
        from llmb_run.render.page import history_as_html  # jinja2 is slow to import

        return history_as_html(history)
    if form == "csv":
        return _as_csv(history)
    return _as_json(history)


def _as_csv(history: History) -> str:
    """The fixed columns come first, and then one for each version and each measurement."""
    rows = [_cells(run) for run in history.runs]
    fixed = [*_RUN_COLUMNS, *METRICS, *_PART_COLUMNS, "nodes", "flagged_nodes", "settings"]
    columns = list(dict.fromkeys([*fixed, *(column for row in rows for column in row)]))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(inert, columns))
    writer.writerows(map(inert, map(row.get, columns)) for row in rows)
    return text.getvalue()


def _cells(run: RunRow) -> dict[str, str | float | None]:
    breakdown = vars(run.step_breakdown_s) if run.step_breakdown_s else {}
    return {
        **{name: getattr(run, name) for name in _RUN_COLUMNS},
        **{str(metric): value for metric, value in run.metrics.items()},
        **{f"{part}_s": seconds for part, seconds in breakdown.items()},
        "nodes": ",".join(run.nodes),
        "flagged_nodes": ",".join(run.flagged_nodes),
        "settings": " ".join(f"{name}={value}" for name, value in run.settings.items()),
        **{f"version of {name}": version for name, version in run.versions.items()},
        **run.measurements,
    }


def _as_json(history: History) -> str:
    """A line for each item of a list. Indenting is done in Python, and would take seconds."""
    encode = json.JSONEncoder(default=vars).encode
    lines = []
    for name, value in vars(history).items():
        if isinstance(value, list) and value:
            text = "[\n    " + ",\n    ".join(map(encode, value)) + "\n  ]"
        else:
            text = encode(value)
        lines.append(f'  "{name}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"
