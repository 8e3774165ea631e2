"""The embedded scheduler: jobs run on this machine, one at a time, in the order they came."""
