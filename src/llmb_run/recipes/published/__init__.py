"""The training speeds that NVIDIA publishes, and which of them a recipe's run matches."""
