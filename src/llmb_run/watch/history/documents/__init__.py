"""A history as tables, notes, charts and CSV rows."""
