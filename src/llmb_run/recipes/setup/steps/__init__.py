"""The kinds of set-up step."""
