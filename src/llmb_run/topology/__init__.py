"""Nodes, switches and the comparison of a part with its peers, for both the launcher and jobs."""
