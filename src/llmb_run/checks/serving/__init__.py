"""The serving benchmark: a server on each group of devices, loaded by AIPerf from its own node."""
