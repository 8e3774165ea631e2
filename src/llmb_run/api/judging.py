"""Judging runs against a baseline, and noting that baseline for `prune`."""

from pathlib import Path

from llmb_run.contract.errors import Warn
from llmb_run.gate import judge as gate
from llmb_run.gate.compare import GateSettings
from llmb_run.gate.evidence import RunSelection
from llmb_run.report.model import Comparison, Report
from llmb_run.storage.prune.referrers import remember


def judge(
    selection: RunSelection, against: Path | Report, settings: GateSettings, warn: Warn
) -> Comparison:
    comparison = gate.judge(selection, against, settings, warn)
    remember(selection.store, "baseline", against, warn)
    return comparison
