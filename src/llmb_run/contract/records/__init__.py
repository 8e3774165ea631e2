"""What a job reads and writes in its run directory: its spec, events and result."""
