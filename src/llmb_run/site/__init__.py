"""Setting a cluster up and checking it."""
