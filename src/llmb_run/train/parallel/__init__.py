"""Spreading a model over the ranks: tensor parallelism, sharding and replication."""
