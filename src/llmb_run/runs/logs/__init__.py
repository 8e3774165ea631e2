"""Reading a run's log."""
