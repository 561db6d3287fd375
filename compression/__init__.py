"""Formats, quantisers and checkpoints."""
