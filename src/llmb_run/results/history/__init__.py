"""Configurations and nodes over time: their trends, lasting changes and slow nodes."""
