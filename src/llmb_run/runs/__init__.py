"""Run directories: the record of every job."""
