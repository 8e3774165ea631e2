"""The models and their layers: our decoder, and pretrained transformers models."""
