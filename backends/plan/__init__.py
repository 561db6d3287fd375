"""Turns each run of lowered nodes into one native call."""
