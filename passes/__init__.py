"""FX graph passes."""
