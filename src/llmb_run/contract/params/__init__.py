"""Declaring and parsing parameters, and the parameters of each kind of workload."""
