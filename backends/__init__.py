"""The `torch.compile` backend."""

from fxlathe.backends.dynamo import backend

__all__ = ["backend"]
