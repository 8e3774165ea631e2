"""What the schedulers' doctor checks share."""
