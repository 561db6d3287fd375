from fxlathe.checkpoints.loading import load
from fxlathe.checkpoints.writing import save

__all__ = ["load", "save"]
