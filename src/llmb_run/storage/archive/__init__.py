"""`llmb-run archive`: packing an install's records and logs into one file."""
