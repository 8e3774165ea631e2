"""`tune`: trying candidate settings of one job briefly, and ranking them."""
