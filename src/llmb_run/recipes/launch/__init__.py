"""Checking and launching an outside recipe."""
