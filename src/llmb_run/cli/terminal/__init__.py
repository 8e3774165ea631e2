"""Output, progress, questions and completion on the terminal."""
