"""Slurm: jobs are submitted with sbatch, and their state comes from sacct and squeue."""
