"""Watching a cluster over time."""
