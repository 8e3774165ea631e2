"""cluster_config.yaml and its sections."""
