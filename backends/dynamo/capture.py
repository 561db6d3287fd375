"""Puts a module's calls under Dynamo, clear of the ways in which Dynamo silently skips them."""

import collections
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxlathe.kernels.torch_private import (
    COMPILED_CALL,
    call_uncompiled,
    compile_apart,
    original_module,
)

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
    return original_module(model)


def _new_frame() -> Callable[..., Any]:
    """Dynamo counts recompiles by code object, and varying sizes by name, so each has its own."""
    code = call_uncompiled.__code__.replace(co_name=f"call_{next(_numbers)}")
    return types.FunctionType(code, globals())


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
    frames: dict[object, Callable[..., Any]] = collections.defaultdict(_new_frame)
    for module in model.modules():
        is_torchs = str(getattr(module.forward, "__module__", "")).startswith("torch.")
        has_weights = any(True for _ in module.parameters())
        earlier = getattr(module, COMPILED_CALL)
        is_free = earlier is None or getattr(earlier, "__module__", None) == __name__
        if is_torchs and has_weights and is_free:
            frame = frames[type(module), repr(module)]  # Layers that are alike share one graph.
            setattr(module, COMPILED_CALL, types.MethodType(frame, module))
    for module in _entries(model):
        call = types.MethodType(_new_frame(), module)
        compiled = compile_apart(call, _RECOMPILE_LIMIT, backend=backend, **settings)
        setattr(module, COMPILED_CALL, compiled)


def after_first_call(model: nn.Module, check: Callable[[nn.Module], None]) -> None:
    """Runs `check` on a compiled model once it has been called. Later calls cost nothing."""
    compiled = getattr(model, COMPILED_CALL)

    @functools.wraps(compiled, updated=())
    def first_call(*args: Any, **kwargs: Any) -> Any:
        result = compiled(*args, **kwargs)
        if not torch.compiler.is_compiling() and getattr(model, COMPILED_CALL) is first_call:
            setattr(model, COMPILED_CALL, compiled)
            check(model)
        return result

    setattr(model, COMPILED_CALL, first_call)
