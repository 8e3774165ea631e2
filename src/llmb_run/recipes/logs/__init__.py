"""A reader for each log format that outside recipes write."""
