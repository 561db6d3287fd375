"""Propagates and plans shardings."""
