"""Whole tasks, such as submitting or judging. They neither print nor exit."""
