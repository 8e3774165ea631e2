"""The stages of an acceptance. Each has its requirements, its jobs, and the samples they give."""
