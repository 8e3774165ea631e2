"""`report A B C`: the figures of several clusters, side by side."""
