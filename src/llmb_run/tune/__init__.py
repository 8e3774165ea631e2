"""`llmb-run tune`: its candidates, trials, ranking and record."""
