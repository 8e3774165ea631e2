"""`llmb-run doctor`: finding what would make a job fail before it is queued."""
