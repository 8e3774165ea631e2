"""Moved to `gate.compare`, `report.build` and `report.selection`."""

from llmb_run.gate.compare import compare
from llmb_run.report.build import report_of as report_of
from llmb_run.report.selection import RunSelection

evidence_of = RunSelection.of_install
judge = compare
