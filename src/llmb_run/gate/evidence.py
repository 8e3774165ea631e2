"""Moved to `report.selection`."""

from llmb_run.report.selection import RunSelection as RunSelection
