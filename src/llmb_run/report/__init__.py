"""`llmb-run report`: grouping runs into configurations, with their statistics."""
