"""Launch LLM training benchmarks. Keep this file free of imports: it travels with every job."""

__version__ = "0.1.0"
