"""Chooses each weight's format and codes by their effect on the model's outputs."""
