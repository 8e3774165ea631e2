"""A Slurm cluster on Google Cloud, as a Cluster Toolkit blueprint."""
