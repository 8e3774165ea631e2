"""`llmb-run history`: configurations and nodes, night by night."""
