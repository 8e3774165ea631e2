"""`llmb-run compare`: judging runs against a baseline."""
