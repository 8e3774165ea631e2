"""`llmb-run archive`, and the reader of its files."""
