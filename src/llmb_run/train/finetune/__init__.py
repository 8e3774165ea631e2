"""Supervised fine-tuning of a transformers model."""
