"""A model's architecture, size, FLOPs and parallel layout."""
