"""The schedulers, each in its own folder. `config.cluster.schedulers` is their registry."""
