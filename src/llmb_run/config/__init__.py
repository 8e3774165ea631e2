"""Readers and models of the files that people write."""
