"""The public codec of NUQ, gemma.cpp's 4.5-bit format."""

from fxlathe.formats.nuq import decode, encode

__all__ = ["decode", "encode"]
