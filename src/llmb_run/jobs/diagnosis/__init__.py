"""Finds out why a job failed."""
