"""Finding out why a job failed."""
