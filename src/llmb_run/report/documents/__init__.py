"""A report as tables, notes, charts and CSV rows."""
