"""How plans, jobs and progress are shown on the terminal."""
