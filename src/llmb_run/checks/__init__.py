"""Checks: jobs in which each node runs independently, without a process group or torch."""

from llmb_run.checks.check import Check, NodeSession, main

__all__ = ["Check", "NodeSession", "main"]
