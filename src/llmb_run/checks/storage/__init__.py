"""The storage test: rates, small files and faulty mounts, from all nodes."""
