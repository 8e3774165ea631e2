"""What the launcher and the trainer agree on. Standard library only."""
