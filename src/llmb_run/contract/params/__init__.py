"""Parameters: how they are declared and parsed, and those of each type of workload."""
