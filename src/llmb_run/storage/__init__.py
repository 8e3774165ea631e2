"""Packing an install's records, and freeing its disk space."""
