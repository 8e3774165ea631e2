"""Timing and profiling training steps."""
