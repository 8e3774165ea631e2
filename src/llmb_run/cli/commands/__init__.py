"""One module for each command of `llmb-run`."""
