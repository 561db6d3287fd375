"""fxlathe's own checkpoint, a folder that docs/checkpoints.md specifies."""
