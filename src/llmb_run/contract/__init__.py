"""Code that both the launcher and the job use. Standard library only."""
