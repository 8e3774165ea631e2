"""A report or a history as one HTML file that needs no network."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from llmb_run.contract.errors import UserError
from llmb_run.contract.grouping import grouped
from llmb_run.render import tables
from llmb_run.report.filters import Filter
from llmb_run.report.model import Configuration, Report, Verdict
from llmb_run.runs.run import Run
from llmb_run.watch.history.build import build_history
from llmb_run.watch.history.model import History
from llmb_run.watch.history.samples import Sampler
from llmb_run.watch.history.tables import Axis, change_table, history_notes, history_tables


def as_html(report: Report, verdicts: Sequence[Verdict], runs: Sequence[Run]) -> str:
    """The page. Its charts read the runs' events."""
    template = _template("page.html.j2")
    from llmb_run.render.charts import charts

    history = build_history(list(map(Sampler().sample, runs)), Filter())
    has_trend = any(trend.can_show_change for trend in history.trends)
    if verdicts:  # the charts show the judged runs, as the tables do
        shown = {run_id for item in report.configurations for run_id in item.run_ids}
        runs = [run for run in runs if run.record.id in shown]
    tone, headline = _headline(report, verdicts)
    configurations = report.configurations
    systems = grouped(configurations, lambda configuration: repr(_system(configuration)))
    return template.render(
        title="Benchmark report",
        report=report,
        tone=tone,
        headline=headline,
        notes=tables.all_notes(report, verdicts),
        stand_ins=list(dict.fromkeys(text for item in configurations for text in item.stand_ins)),
        verdicts=tables.verdict_table(verdicts),
        main_tables=tables.main_tables(report),
        further_tables=tables.further_tables(report),
        changes=change_table(history) if has_trend else None,
        charts=charts(report, runs, history if has_trend else None),
        systems=[([item.label for item in group], _system(group[0])) for group in systems],
        run_count=sum(len(item.run_ids) for item in configurations),
        nodes={node for run in runs if run.result for node in run.result.nodes},
    )


def history_as_html(history: History) -> str:
    """The page of a history."""
    template = _template("page_history.html.j2")
    from llmb_run.render.charts import charts_of_history

    axis = Axis(history)
    tone, headline = _history_headline(history)
    return template.render(
        title="Benchmark history",
        history=history,
        axis=axis,
        tone=tone,
        headline=headline,
        notes=history_notes(history),
        tables=history_tables(history, axis),
        charts=charts_of_history(history),
    )


def _template(name: str) -> Template:
    if not importlib.util.find_spec("matplotlib"):
        raise UserError("The HTML report needs matplotlib. Install llmb-run's `report` extra.")
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template(name)


def _history_headline(history: History) -> tuple[str, str]:
    """The style of the box at the top of a history's page, and its text."""
    trends = history.trends
    faults = {
        "figure(s) below an earlier level": sum(trend.has_standing_loss for trend in trends),
        "node(s) slow or faulty again and again": sum(node.is_named for node in history.nodes),
    }
    doubts = {
        "figure(s) down in the last nights": sum(
            trend.recent.is_loss for trend in trends if trend.recent
        ),
        "configuration(s) with a failure on their last night": sum(
            item.nights[-1].failed > 0 for item in history.configurations
        ),
        "node(s) to watch": sum(node.status == "watch" for node in history.nodes),
        "unreadable record(s)": len(history.damaged),
    }
    if found := [f"{count} {text}" for text, count in (faults | doubts).items() if count]:
        return "bad" if any(faults.values()) else "open", "; ".join(found)
    if not any(trend.can_show_change for trend in trends):
        return "open", "Too few nights to show a change"
    return "good", "No standing loss, and no node that is slow again and again"


def _headline(report: Report, verdicts: Sequence[Verdict]) -> tuple[str, str]:
    """The style of the box at the top of the page, and its text."""
    outcomes = [verdict.verdict for verdict in verdicts]
    of_all = f"of {len(outcomes)} configuration(s)"
    if "fail" in outcomes:
        return "bad", f"Fail: {outcomes.count('fail')} {of_all} fall short of the baseline"
    if not verdicts and any(finding.is_open_fault for finding in report.findings):
        return "bad", "Fail: a check found a fault"
    if "inconclusive" in outcomes:
        return "open", f"Inconclusive: {outcomes.count('inconclusive')} {of_all} cannot be judged"
    if tables.report_notes(report) or any(verdict.warnings for verdict in verdicts):
        if verdicts:
            return "open", "Needs attention, though the baseline is met"
        return "open", "Needs attention"
    if verdicts:
        return "good", "Pass: every configuration meets the baseline"
    if not report.configurations:
        return "open", "No result yet"
    return "good", "No fault found; speed was not held against a baseline"


def _system(configuration: Configuration) -> dict[str, str]:
    facts = {"device": configuration.device or configuration.gpu_type}
    if configuration.throughput:
        peak = configuration.peak
        facts["dense peak"] = (
            f"{peak.tflops:g} {peak.dtype} TFLOPS ({peak.source})" if peak else "unknown"
        )
        facts["FLOPs convention"] = configuration.flops_convention or "unknown"
    return facts | configuration.versions | configuration.environment
