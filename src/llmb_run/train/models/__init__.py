"""The models that train, and their layers: our decoder, and pretrained transformers models."""
