"""Slurm: jobs go in through sbatch, and their state comes from sacct and squeue."""
