"""Spool: a scheduler that starts each job at once. A test copies it to `schedulers/spool`."""
