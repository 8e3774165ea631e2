"""Outside recipes in NVIDIA's format: their set-up, their launch and their logs."""
