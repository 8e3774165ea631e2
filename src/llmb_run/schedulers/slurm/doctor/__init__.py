"""The doctor's checks of Slurm."""
