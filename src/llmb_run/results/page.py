"""The acceptance report: one HTML file that needs no network."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json
from llmb_run.results import tables
from llmb_run.results.report import findings, grouped, label
from llmb_run.runs.run import Run


def as_html(report: Json, verdicts: Sequence[Json], runs: Sequence[Run]) -> str:
    if not importlib.util.find_spec("matplotlib"):
        raise UserError("The HTML report needs matplotlib. Install llmb-run's `report` extra.")
    from llmb_run.results.charts import charts

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html.j2").read_text("utf-8"))
    tone, headline = _headline(report, verdicts)
    entries = report["configurations"]
    return template.render(
        report=report,
        tone=tone,
        headline=headline,
        findings=[*findings(report), *tables.changes(verdicts)],
        stand_ins=list(dict.fromkeys(text for entry in entries for text in entry["stand_ins"])),
        verdicts=tables.verdict_table(verdicts),
        configurations=tables.configuration_table(report),
        left_out=tables.left_out_tables(report),
        charts=charts(report, runs),
        systems=[
            ([label(entry) for entry in group], _system(group[0]))
            for group in grouped(entries, lambda entry: repr(_system(entry)))
        ],
        run_count=sum(len(entry["run_ids"]) for entry in entries),
        nodes={node for run in runs if run.result for node in run.result["nodes"]},
    )


def _headline(report: Json, verdicts: Sequence[Json]) -> tuple[str, str]:
    words = [verdict["verdict"] for verdict in verdicts]
    of_all = f"of {len(words)} configuration(s)"
    if "fail" in words:
        return "bad", f"Fail: {words.count('fail')} {of_all} fall short of the baseline"
    if "inconclusive" in words:
        return "open", f"Inconclusive: {words.count('inconclusive')} {of_all} cannot be judged"
    if findings(report):
        return "open", "Needs attention" + ", though the baseline is met" * bool(words)
    if words:
        return "good", "Pass: every configuration meets the baseline"
    if not report["configurations"]:
        return "open", "No result yet"
    return "good", "No fault found; speed was not held against a baseline"


def _system(entry: Json) -> Json:
    peak = entry["peak"]
    return {
        "device": entry["device"] or entry["gpu_type"],
        "dense peak": f"{peak['tflops']:g} {peak['dtype']} TFLOPS ({peak['source']})"
        if peak
        else "unknown",
        "FLOPs convention": entry["flops_convention"],
        **entry["versions"],
        **entry["environment"],
    }
