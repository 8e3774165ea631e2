"""The training core that every workload shares."""
