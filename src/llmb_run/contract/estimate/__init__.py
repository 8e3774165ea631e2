"""Estimates of a training step's memory and time, and fitting a job to its device."""
