"""The supervisor in each pod. It is shipped with the job, and imports only `contract`."""
