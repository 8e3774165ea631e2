"""`llmb-run accept`: its stages, rules, record and document."""
