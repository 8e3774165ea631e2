"""The test of one node: its inventory, health, devices and disk."""
