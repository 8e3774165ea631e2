"""The schedulers, each in its own folder behind one registry."""
