"""The table and the CSV rows that show NVIDIA's published figures."""

from collections.abc import Sequence

from llmb_run.recipes.published.matching import PublishedFigure
from llmb_run.recipes.published.table import SOURCE
from llmb_run.render.document import Cell, Table
from llmb_run.render.text import formatted, number

_CAPTION = f"From {SOURCE}. Only a row that matches in every setting gets a ratio."


def published_tables(figures: Sequence[PublishedFigure]) -> list[Table]:
    """Return the table, unless none of the runs is of a training recipe."""
    header = ["CONFIGURATION", "RUNS", "TFLOPS/DEVICE", "PUBLISHED", "RATIO", "ROW", "DIFFERENCES"]
    rows = [
        [
            figure.configuration,
            str(len(figure.job_ids)),
            number(figure.tflops_per_device),
            number(figure.row.tflops_per_device if figure.row else None),
            formatted(figure.ratio, ".3f"),
            figure.row.describe() if figure.row else "none for this model",
            "; ".join(figure.differences) or "-",
        ]
        for figure in figures
    ]
    return [Table("NVIDIA's published figures", header, rows, _CAPTION)] if rows else []


def published_cells(figures: Sequence[PublishedFigure], label: Cell) -> dict[str, Cell]:
    """Return a configuration's extra cells, if all of its runs have the same nearest row."""
    own = [figure for figure in figures if figure.configuration == label]
    if len(own) > 1:
        return {"published_differences": "its runs had different settings; see the JSON"}
    if not own or own[0].row is None:
        return {}
    return {
        "published_tflops_per_device": own[0].row.tflops_per_device,
        "published_ratio": own[0].ratio,
        "published_row": own[0].row.describe(),
        "published_differences": "; ".join(own[0].differences),
    }
