"""Monitors the ranks of any job: hangs, crashes and the software in use."""
