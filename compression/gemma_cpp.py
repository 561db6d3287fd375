"""The public functions for gemma.cpp's .sbs weight files."""

from fxlathe.checkpoints.gemma_cpp.building import to_hf
from fxlathe.checkpoints.gemma_cpp.converting import convert
from fxlathe.checkpoints.gemma_cpp.reading import read

__all__ = ["convert", "read", "to_hf"]
