"""`llmb-install`: making an install and adding workloads to it."""
