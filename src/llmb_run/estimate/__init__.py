"""`llmb-run estimate`: how long a training run will take, and what it will cost."""
