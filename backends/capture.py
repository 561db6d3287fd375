"""Puts a module's calls under Dynamo, clear of the ways in which Dynamo silently skips them."""

import contextlib
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import nn

from fxlathe.kernels import torch_private

# After a graph break one frame serves every layer, and may be compiled once for each.
_RECOMPILE_LIMIT = 64


def checked_root(model: object, caller: str) -> nn.Module:
    """The user's own module, if `model` is what `torch.compile` wrapped it in."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"fxlathe.{caller} takes a torch.nn.Module, not {type(model).__name__}. "
            "For a function, use torch.compile(function, backend='fxlathe')."
        )
    return torch_private.original_module(model)


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def _new_frame() -> Callable[..., Any]:
    """A `_call` with its own code object, which is what Dynamo counts recompiles by."""
    return types.FunctionType(_call.__code__.replace(), globals())


def _is_ours(call: Any) -> bool:
    return getattr(call, "__module__", None) == __name__


def _entries(model: nn.Module) -> list[nn.Module]:
    """`generate` runs an encoder on its own, before it first calls the model."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        encoder = getattr(model, "get_encoder", lambda: model)()
        return list({id(module): module for module in (model, encoder)}.values())
    return [model]


def compile_in_place(model: nn.Module, backend: Callable[..., Any], **settings: Any) -> None:
    """Like `model.compile(backend=backend, **settings)`.

    Dynamo never starts a graph in torch's own code, such as `nn.Linear.forward`. So such modules
    get a frame of ours in front, which matters when a graph break leaves their caller uncompiled.
    """
    frames: dict[Hashable, Callable[..., Any]] = {}
    for module in model.modules():
        own_code = not str(getattr(module.forward, "__module__", "")).startswith("torch.")
        has_weights = any(True for _ in module.parameters())
        earlier = module._compiled_call_impl
        if not own_code and has_weights and (earlier is None or _is_ours(earlier)):
            # Layers that are alike share one frame, and so one graph.
            kind = type(module), repr(module)
            frame = frames.setdefault(kind, _new_frame())
            module._compiled_call_impl = types.MethodType(frame, module)
    for module in _entries(model):
        module._compiled_call_impl = torch.compile(
            types.MethodType(_new_frame(), module),
            backend=backend,
            isolate_recompiles=True,
            recompile_limit=_RECOMPILE_LIMIT,
            **settings,
        )


@contextlib.contextmanager
def compiled_for_now(
    model: nn.Module, backend: Callable[..., Any] | None, **settings: Any
) -> Iterator[None]:
    """Compiles `model`, or with no backend runs it eagerly, and then puts it back as it was."""
    before = [(module, vars(module).pop("_compiled_call_impl", None)) for module in model.modules()]
    try:
        if backend is not None:
            compile_in_place(model, backend, **settings)
        yield
    finally:
        for module, call in before:
            vars(module).pop("_compiled_call_impl", None)
            if call is not None:
                module._compiled_call_impl = call
