"""The output of `llmb-run estimate`: a row for each job, and where its figures come from."""

from collections.abc import Iterator
from dataclasses import dataclass

from llmb_run.contract.grouping import grouped
from llmb_run.estimate.model import SourcedFigure, TrainingEstimate
from llmb_run.planning.sweeps import differing, in_words
from llmb_run.render.document import Document, Table
from llmb_run.render.text import formatted, number, percent

_FIGURES = {
    "tokens_per_s": "tokens/s",
    "between_steps_s": "between steps",
    "startup_s": "start-up",
    "compiling_s": "compiling",
    "ending_s": "ending",
    "checkpoint_gb": "checkpoint",
    "save_s": "save",
    "stall_s": "save's stall",
    "load_s": "load",
    "waiting_s": "wait to restart",
}
_TIME_UNITS = (("d", 86_400), ("h", 3600), ("min", 60))


@dataclass
class EstimateDocument(Document):
    estimates: list[TrainingEstimate]

    def data(self) -> object:
        return self.estimates

    def blocks(self) -> list[Table]:
        tables = []
        for group in grouped(self.estimates, _name):
            tables += [_results(group), _sources(group)]
        return tables

    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for each in self.estimates for note in each.notes))


def _results(group: list[TrainingEstimate]) -> Table:
    first = group[0]
    header = ["SCALE", "TOKENS/S", "BASIS", "GOODPUT", "DAYS", "DEVICE-HOURS", "COST"]
    header += ["CHECKPOINT", "SAVE EVERY", "BEST"]
    rows = [
        [
            label,
            number(each.tokens_per_s),
            each.basis,
            percent(each.goodput),
            _days(each.days),
            number(each.device_hours),
            formatted(each.cost, ",.0f" if (each.cost or 0) >= 1000 else ".2f"),
            "-" if each.checkpoint_gb is None else f"{number(each.checkpoint_gb)} GB",
            _interval(each.checkpoint_interval_s, each.checkpoint_interval_steps),
            _interval(each.best_checkpoint_interval_s, each.best_checkpoint_interval_steps),
        ]
        for label, each in zip(_labels(group), group, strict=True)
    ]
    hidden = {"COST"} if first.price is None else set()
    if all(row[-1] == row[-2] for row in rows):
        hidden.add("BEST")
    shown = [place for place, name in enumerate(header) if name not in hidden]
    price = "" if first.price is None else f", and a price of {first.price:g} for a device-hour"
    return Table(
        f"{_name(first)} on {first.tokens:,} tokens",
        [header[place] for place in shown],
        [[row[place] for place in shown] for row in rows],
        f"With {first.failure_rate:g} failures for each node and day{price}.",
    )


def _sources(group: list[TrainingEstimate]) -> Table:
    """Return each figure once for the scales that share it."""
    rows = []
    for field, title in _FIGURES.items():
        for same in grouped(_figures(group, field), lambda item: item[1]):
            labels = [label for label, _ in same]
            scales = "all" if len(labels) == len(group) > 1 else ", ".join(labels)
            rows.append([title, scales, *same[0][1]])
    return Table("Based on", ["FIGURE", "SCALE", "VALUE", "BASIS", "FROM"], rows)


def _figures(group: list[TrainingEstimate], field: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    for label, each in zip(_labels(group), group, strict=True):
        figure: SourcedFigure | None = getattr(each.inputs, field)
        if figure is None or (field == "stall_s" and figure == each.inputs.save_s):
            continue
        value = _time(figure.value)
        if field in ("tokens_per_s", "checkpoint_gb"):
            value = number(figure.value) + (" GB" if field == "checkpoint_gb" else "")
        jobs = f"job {', '.join(figure.job_ids)}: " if figure.job_ids else ""
        yield label, (value, figure.basis, jobs + figure.source)


def _name(estimate: TrainingEstimate) -> str:
    return f"{estimate.workload}_{estimate.model_size} {estimate.dtype}"


def _labels(group: list[TrainingEstimate]) -> list[str]:
    """Return each row's scale, with the settings of a sweep."""
    swept = differing([each.settings for each in group])
    return [
        f"{each.scale} {in_words(settings)}".strip()
        for each, settings in zip(group, swept, strict=True)
    ]


def _days(days: float | None) -> str:
    if days is None or days >= 1:
        return number(days)
    return f"{days:.2g} ({_time(days * 86_400)})"


def _interval(seconds: float | None, steps: int | None) -> str:
    return "never" if seconds is None else f"{steps:,} steps ({_time(seconds)})"


def _time(seconds: float) -> str:
    unit, size = next((each for each in _TIME_UNITS if seconds >= 2 * each[1]), ("s", 1))
    return f"{number(float(f'{seconds / size:.3g}'))} {unit}"
