"""A kind of workload that measures request latency. A test copies it to `kinds/latency`."""
