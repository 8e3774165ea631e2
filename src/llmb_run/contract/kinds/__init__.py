"""The kinds of workload, and resolving a job's parameters from its metadata."""
