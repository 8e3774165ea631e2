"""The export of the latest results to Prometheus."""
