"""From planned jobs to scripts, and the schedulers that run them."""
