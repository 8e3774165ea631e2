"""The single-node test: inventory, health, devices and storage."""
