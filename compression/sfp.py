"""The public codec of SFP, gemma.cpp's 8-bit float."""

from fxlathe.formats.sfp import decode, encode

__all__ = ["decode", "encode"]
