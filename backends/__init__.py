"""The `torch.compile` backend."""

from fxlathe.backends.dynamo.entry import backend

__all__ = ["backend"]
