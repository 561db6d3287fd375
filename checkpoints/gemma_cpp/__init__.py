"""Writes, reads and runs gemma.cpp's .sbs weight files."""

from fxlathe.checkpoints.gemma_cpp._convert import convert
from fxlathe.checkpoints.gemma_cpp._read import read
from fxlathe.checkpoints.gemma_cpp._to_hf import to_hf

__all__ = ["convert", "read", "to_hf"]
