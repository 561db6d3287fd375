"""Reads the files of other quantisers: GGUF, GPTQ, AWQ, compressed-tensors and more."""
