"""The built-in scheduler: jobs run on this machine, one at a time, in submission order."""
