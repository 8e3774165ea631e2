"""Planning, submitting, following and resuming jobs."""
