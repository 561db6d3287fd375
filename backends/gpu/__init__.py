"""Lowers a graph to the Triton kernels, as `backends/plan/` does to the native ones."""
