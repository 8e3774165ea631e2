"""A report as one HTML file that needs no network."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from llmb_run.contract.errors import UserError
from llmb_run.results.grouping import grouped
from llmb_run.results.model import Configuration, Report, Verdict
from llmb_run.results.render import tables
from llmb_run.runs.run import Run


def as_html(report: Report, verdicts: Sequence[Verdict], runs: Sequence[Run]) -> str:
    """The page. Its charts read the runs' events."""
    if not importlib.util.find_spec("matplotlib"):
        raise UserError("The HTML report needs matplotlib. Install llmb-run's `report` extra.")
    from llmb_run.results.render.charts import charts

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html.j2").read_text("utf-8"))
    if verdicts:  # the charts show the judged runs, as the tables do
        shown = {run_id for item in report.configurations for run_id in item.run_ids}
        runs = [run for run in runs if run.record.id in shown]
    tone, headline = _headline(report, verdicts)
    configurations = report.configurations
    systems = grouped(configurations, lambda configuration: repr(_system(configuration)))
    return template.render(
        report=report,
        tone=tone,
        headline=headline,
        notes=tables.all_notes(report, verdicts),
        stand_ins=list(dict.fromkeys(text for item in configurations for text in item.stand_ins)),
        verdicts=tables.verdict_table(verdicts),
        main_tables=tables.main_tables(report),
        further_tables=tables.further_tables(report),
        charts=charts(report, runs),
        systems=[([item.label for item in group], _system(group[0])) for group in systems],
        run_count=sum(len(item.run_ids) for item in configurations),
        nodes={node for run in runs if run.result for node in run.result.nodes},
    )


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
