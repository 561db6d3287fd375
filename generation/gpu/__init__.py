"""Runs a decode step, of any sequences, as one CUDA graph."""
