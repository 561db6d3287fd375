"""Runs many requests at once, within a budget of memory."""
