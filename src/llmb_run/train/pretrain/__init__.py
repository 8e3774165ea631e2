"""Pretraining from random weights, on a decoder of our own."""
