"""Collectives over MPI, by our backend on mpi4py or by the one built into torch."""
