"""Job files, in YAML and in plain text."""
