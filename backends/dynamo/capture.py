"""Puts a module's calls under Dynamo, clear of the ways in which Dynamo silently skips them."""

import contextlib
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fxlathe.kernels import torch_private

# After a graph break one frame serves every layer, and may be compiled once for each.
_RECOMPILE_LIMIT = 64
_numbers = itertools.count()


def checked_root(model: object, caller: str) -> nn.Module:
    """The user's own module, if `model` is what `torch.compile` wrapped it in."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"fxlathe.{caller} takes a torch.nn.Module, not {type(model).__name__}. "
            "For a function, use torch.compile(function, backend='fxlathe')."
        )
    return torch_private.original_module(model)


def _call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return self._call_impl(*args, **kwargs)


def _new_frame() -> Callable[..., Any]:
    """A copy of `_call`. Dynamo counts recompiles by code object, and varying sizes by name."""
    return types.FunctionType(_call.__code__.replace(co_name=f"call_{next(_numbers)}"), globals())


def _is_ours(call: Any) -> bool:
    return getattr(call, "__module__", None) == __name__


def _entries(model: nn.Module) -> list[nn.Module]:
    """The modules that get called from outside the model's own forward.

    A wrapper, such as PEFT's, hands `generate` on to the model inside, and that runs an encoder on
    its own before it first calls the model.
    """
    entries = [model, *(module for module in model.modules() if hasattr(type(module), "generate"))]
    for module in tuple(entries):
        if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
            entries.append(module.get_encoder() if hasattr(module, "get_encoder") else module)  # type: ignore[operator]
    return list({id(module): module for module in entries}.values())


def compile_in_place(model: nn.Module, backend: Callable[..., Any], **settings: Any) -> None:
    """Like `model.compile(backend=backend, **settings)`.

    Dynamo never starts a graph in torch's own code, such as `nn.Linear.forward`. So such modules
    get a frame of ours in front, which matters when a graph break leaves their caller uncompiled.
    """
    frames: dict[object, Callable[..., Any]] = {}
    for module in model.modules():
        own_code = not str(getattr(module.forward, "__module__", "")).startswith("torch.")
        has_weights = any(True for _ in module.parameters())
        earlier = module._compiled_call_impl
        if not own_code and has_weights and (earlier is None or _is_ours(earlier)):
            # Layers that are alike share one frame, and so one graph.
            kind = type(module), repr(module)
            frames[kind] = frames.get(kind) or _new_frame()
            module._compiled_call_impl = types.MethodType(frames[kind], module)
    settings.update(backend=backend, isolate_recompiles=True, recompile_limit=_RECOMPILE_LIMIT)
    for module in _entries(model):
        call = types.MethodType(_new_frame(), module)
        module._compiled_call_impl = torch.compile(call, **settings)


def after_first_call(model: nn.Module, check: Callable[[nn.Module], None]) -> None:
    """Runs `check` on a compiled model once it has been called. Later calls cost nothing."""
    compiled: Any = model._compiled_call_impl

    def first_call(*args: Any, **kwargs: Any) -> Any:
        result = compiled(*args, **kwargs)
        if not torch.compiler.is_compiling() and model._compiled_call_impl is first_call:
            model._compiled_call_impl = compiled
            check(model)
        return result

    first_call.compiled = compiled  # type: ignore[attr-defined]
    model._compiled_call_impl = first_call


@contextlib.contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """Makes `model` run eagerly, and afterwards puts it back as it was."""
    before = [(module, vars(module).pop("_compiled_call_impl", None)) for module in model.modules()]
    try:
        yield
    finally:
        for module, call in before:
            vars(module).pop("_compiled_call_impl", None)
            if call is not None:
                module._compiled_call_impl = call


@contextlib.contextmanager
def compiled_for_now(
    model: nn.Module, backend: Callable[..., Any], **settings: Any
) -> Iterator[None]:
    """Compiles `model` in place, and afterwards puts it back as it was."""
    with uncompiled(model):
        compile_in_place(model, backend, **settings)
        yield
