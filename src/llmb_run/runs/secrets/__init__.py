"""Finding and masking the secrets in a run's files."""
