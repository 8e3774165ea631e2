"""Workloads' folders and their metadata.yaml."""
