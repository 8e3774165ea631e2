"""From measurements to findings. Pure functions, for the launcher and for jobs alike."""
