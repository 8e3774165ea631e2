"""Moved to `standings`."""

from llmb_run.accept.standings import Standing, Standings

__all__ = ["Standing", "Standings"]
