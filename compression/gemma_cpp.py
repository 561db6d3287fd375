"""The public functions for gemma.cpp's .sbs weight files."""

from fxlathe.checkpoints.gemma_cpp import convert, read, to_hf

__all__ = ["convert", "read", "to_hf"]
