"""Checks: jobs in which each node works alone, with no process group and no need of torch."""

from llmb_run.checks.check import Check, NodeSession
from llmb_run.checks.entry import main

__all__ = ["Check", "NodeSession", "main"]
