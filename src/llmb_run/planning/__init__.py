"""From a request to a validated, frozen list of jobs."""
