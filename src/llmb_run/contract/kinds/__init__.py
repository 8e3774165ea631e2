"""The kinds of workload, their registry, and resolving a job's parameters from its metadata."""
