"""Collectives over MPI, using our mpi4py backend or the one built into torch."""
