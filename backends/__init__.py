"""The `torch.compile` backend."""

from typing import Any


def __getattr__(name: str) -> Any:
    """`torch.compile` asks for `backend` before it traces anything."""
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fxlathe.backends.dynamo import entry, hooks

    hooks.watch_frames()
    return entry.backend
