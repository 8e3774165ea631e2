"""Watching the ranks of any job, training or not: hangs, deaths and the software in use."""
