"""The output of `llmb-run compare`, and of `llmb-run report --baseline`."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmb_run.contract.text import first_few
from llmb_run.render.document import Case, Cell, JunitDocument, Sheet, Suite, Table, Tone
from llmb_run.render.text import formatted, number
from llmb_run.report.documents import notes
from llmb_run.report.documents.document import ReportDocument
from llmb_run.report.documents.sheet import setup_cells, value_cells
from llmb_run.report.metrics import describe_measurement
from llmb_run.report.model import Comparison, MetricVerdict, Verdict
from llmb_run.runs.run import Run


@dataclass
class ComparisonDocument(JunitDocument):
    """The verdicts alone."""

    comparison: Comparison
    runs: Sequence[Run]

    def data(self) -> object:
        return self.comparison.verdicts

    def blocks(self) -> list[Table]:
        return [_verdict_table(self.comparison.verdicts)]

    def notes(self) -> list[str]:
        verdicts = self.comparison.verdicts
        passed = sum(verdict.verdict == "pass" for verdict in verdicts)
        total = f"{passed} of {len(verdicts)} pass at a threshold of {self.comparison.threshold:g}."
        return [*self._details(), total]

    def suite(self) -> Suite:
        cases = [self._case(verdict) for verdict in self.comparison.verdicts]
        return Suite("llmb-run", cases, "\n".join(self._details()) or None)

    def _details(self) -> list[str]:
        report, verdicts = self.comparison.report, self.comparison.verdicts
        findings = [*report.findings, *(item for verdict in verdicts for item in verdict.findings)]
        return [
            *notes.open_finding_notes(report),
            *notes.retest_notes(report),
            *_verdict_notes(verdicts),
            *notes.exclusion_notes(findings, self.runs),
        ]

    def _case(self, verdict: Verdict) -> Case:
        lines = [
            "  ".join(_verdict_cells(verdict)),
            *notes.finding_notes(verdict.findings),
            *_verdict_notes([verdict]),
            *notes.exclusion_notes(verdict.findings, self.runs),
            *verdict.warnings,
        ]
        reason = str(verdict.reason)
        return Case(verdict.workload, verdict.label, verdict.verdict, reason, "\n".join(lines))


@dataclass
class JudgedReportDocument(ReportDocument):
    """A report that starts with its verdicts."""

    verdicts: Sequence[Verdict]

    def data(self) -> object:
        return {**vars(self.report), "verdicts": self.verdicts}

    def sheet(self) -> Sheet:
        """Add rows for the baseline and the verdicts. The `period` column tells them apart."""
        sheet = super().sheet()
        rows = [{"period": "after"} | row for row in sheet.rows]
        rows += [
            {**setup_cells(entry), "period": "before", "runs": entry.run_count} | value_cells(entry)
            for entry in self.report.before
        ]
        return Sheet(sheet.fixed_columns, [*rows, *map(_verdict_row, self.verdicts)])

    def main_tables(self) -> list[Table]:
        return [_verdict_table(self.verdicts), *super().main_tables()]

    def baseline_notes(self) -> list[str]:
        warnings = (warning for verdict in self.verdicts for warning in verdict.warnings)
        return [*_verdict_notes(self.verdicts), *dict.fromkeys(warnings)]

    def charted_runs(self) -> list[Run]:
        """Return only the judged runs, which are the ones in the tables."""
        judged = {run_id for item in self.report.configurations for run_id in item.run_ids}
        return [run for run in self.runs if run.record.id in judged]

    def conclusion(self) -> tuple[Tone, str]:
        outcomes = [verdict.verdict for verdict in self.verdicts]
        of_all = f"of {len(outcomes)} configuration(s)"
        if count := outcomes.count("fail"):
            return "fail", f"Fail: {count} {of_all} fall short of the baseline"
        if count := outcomes.count("inconclusive"):
            return "inconclusive", f"Inconclusive: {count} {of_all} cannot be judged"
        has_warnings = any(verdict.warnings for verdict in self.verdicts)
        if has_warnings or notes.attention_notes(self.report, self.runs):
            return "inconclusive", "Needs attention, though the baseline is met"
        return "pass", "Pass: every configuration meets the baseline"


def _verdict_table(verdicts: Sequence[Verdict]) -> Table:
    header = ["CONFIGURATION", "VERDICT", "METRIC", "BASELINE", "CURRENT", "RATIO", "95% CI"]
    rows = [
        [verdict.label, *_verdict_cells(verdict), " ".join((verdict.reason or "").split())]
        for verdict in verdicts
    ]
    return Table("Against the baseline", [*header, "REASON"], rows, is_main=True)


def _verdict_cells(verdict: Verdict) -> list[str]:
    """Return the outcome, and the values of the worst metric."""
    return [
        verdict.verdict.upper(),
        verdict.metric or "-",
        number(verdict.baseline),
        number(verdict.current),
        formatted(verdict.ratio, ".3f"),
        "{:.3f}-{:.3f}".format(*verdict.interval) if verdict.interval else "-",
    ]


def _verdict_row(verdict: Verdict) -> dict[str, Cell]:
    return {
        **setup_cells(verdict),
        "period": "verdict",
        "verdict": verdict.verdict,
        "metric": verdict.metric,
        "ratio": verdict.ratio,
        "reason": verdict.reason,
        "job_ids": "; ".join(map(str, verdict.job_ids)),
    }


def _verdict_notes(verdicts: Sequence[Verdict]) -> list[str]:
    """Return what does not fit in the table of verdicts, apart from the findings."""
    lines = []
    for verdict in verdicts:
        for outcome, words in (("fail", "Below the baseline"), ("inconclusive", "Inconclusive")):
            names = [_name(metric) for metric in verdict.metrics if metric.verdict == outcome]
            if names and names != [_name(verdict)]:
                lines.append(f"{words} in {verdict.label}: {first_few(names)}.")
        if verdict.not_judged:
            listed = first_few(verdict.not_judged)
            lines.append(f"Not judged in {verdict.label} (no baseline value): {listed}.")
    changes = dict.fromkeys(change for verdict in verdicts for change in verdict.changes)
    return lines + [f"Changed since the baseline: {change}" for change in changes]


def _name(verdict: MetricVerdict) -> str:
    return describe_measurement(str(verdict.metric), verdict.labels)
