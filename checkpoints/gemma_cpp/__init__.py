"""Writes, reads and runs gemma.cpp's .sbs weight files."""
