"""Rendering job scripts and manifests."""
