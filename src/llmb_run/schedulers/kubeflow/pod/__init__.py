"""What runs in each pod around the ranks. It travels with the job, and imports only `contract`."""
