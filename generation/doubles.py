"""The modules on which a call of a model's own `generate` runs, which are that call's to change."""

import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from transformers import GenerationMixin

from fxlathe.compression.twin import twin_of
from fxlathe.generation.encoders import plan_encoders
from fxlathe.generation.errors import UntraceableError
from fxlathe.generation.probe import check_hooks
from fxlathe.generation.sequence import KVCache
from fxlathe.kernels import torch_private
from fxlathe.kernels.torch_private import CHILDREN, COMPILED_CALL, children_of

_locks: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


class Doubles(NamedTuple):
    modules: dict[str, nn.Module]
    """By their paths."""
    calls: dict[str, Callable[..., Any]]
    """How to run each of those that have `generate`."""
    lock: contextlib.AbstractContextManager[Any]


def doubles(model: nn.Module, cache: KVCache | None) -> Doubles:
    """A twin, which is compiled if the model is, and whose encoders run on plans."""
    root = torch_private.original_module(model)
    originals = dict(root.named_modules())
    paths = [path for path, module in originals.items() if isinstance(module, GenerationMixin)]
    try:
        check_hooks(root)
    except UntraceableError:
        # A hook may know its module. So the model's own run, and may keep one call's state.
        modules, lock = dict[str, nn.Module](), _locks.setdefault(root, threading.RLock())
        _copy_down_to(paths, root, "", modules)
        return Doubles(modules, {path: originals[path] for path in paths}, lock)
    modules = dict(twin_of(root).named_modules())
    for path, module in originals.items():
        if (compiled := vars(module).get(COMPILED_CALL)) is not None:
            twin = modules[path]
            vars(twin)[COMPILED_CALL] = torch_private.compiled_call_for(compiled, twin)
    plan_encoders(model, modules[""], None if cache is None else cache._encoded)
    calls = {
        path: vars(modules[path]).get(COMPILED_CALL)
        or functools.partial(torch_private.call_uncompiled, modules[path])
        for path in paths
    }
    return Doubles(modules, calls, contextlib.nullcontext())


def _copy_down_to(paths: list[str], module: nn.Module, at: str, copies: dict[str, Any]) -> Any:
    if at and not any(f"{path}.".startswith(f"{at}.") for path in paths):
        return module
    new = copies[at] = copy.copy(module)
    vars(new)[CHILDREN] = {
        name: _copy_down_to(paths, child, f"{at}.{name}".lstrip("."), copies)
        for name, child in children_of(module).items()
    }
    return new
