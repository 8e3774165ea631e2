"""`llmb-run accept`: testing a cluster in stages, and judging it."""
