"""`llmb-run prune`: deleting large files that nothing refers to."""
