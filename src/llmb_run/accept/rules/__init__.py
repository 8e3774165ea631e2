"""The rules that turn an acceptance's evidence into its verdict."""
