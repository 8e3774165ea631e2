"""Jobs as steps of the Slurm allocation that the launcher is in. Users cannot select it."""
