"""Digests of everything that a traced step depends on, apart from the values of weights."""

import contextlib
import enum
import functools
import hashlib
import inspect
import sys
import types
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxlathe.kernels import native

_NAMES = frozenset({"_name_or_path", "_commit_hash", "name_or_path"})
_UNREAD = _NAMES | {*vars(nn.Module()), "_compiled_call_impl"} - {"training"}
_SOURCES = ("backends", "passes", "sharding_prop", "compression", "kernels")
_PLAIN = (bool, int, float, str, torch.dtype, torch.device, enum.Enum, bytes, type(None))
_LIBRARIES = frozenset({"torch", "transformers", "kernels", "fxlathe"})


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@functools.cache
def _software() -> list[Any]:
    # Files, not fxlathe's version, since a checkout changes under one version.
    backends = Path(__file__).parents[1]
    folders = (backends.with_name(name) for name in _SOURCES)
    sources = sorted(path for folder in folders for path in folder.rglob("*.py"))
    files = [_stamp(path) for path in (*sources, native.LIBRARY)]
    return [files, torch.__version__, version("transformers")]


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr((_software(), parts)).encode()).hexdigest()


@functools.cache
def _file_of(module_name: str) -> tuple[int, int] | None:
    path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    return _stamp(path) if path.is_file() else None


@functools.cache
def _code(code: types.CodeType) -> str:
    constants = [_setting(constant, {}) for constant in code.co_consts]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()


def _is_library(value: Any) -> bool:
    """What these libraries' functions and objects hold follows from their versions."""
    name = (
        value.__globals__.get("__name__") if inspect.isfunction(value) else type(value).__module__
    )
    package = str(name).partition(".")[0]
    return package in _LIBRARIES or (package in sys.stdlib_module_names and package != "types")


def _captured(function: types.FunctionType) -> list[Any]:
    """The defaults, closure and globals that a function reads."""
    cells = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            cells.append(cell.cell_contents)
    used = [function.__globals__.get(name) for name in function.__code__.co_names]
    return [function.__defaults__, function.__kwdefaults__, cells, used]


def _setting(value: Any, seen: dict[int, int]) -> Any:
    """The same in every process. An object in `seen` goes by its number there."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, tuple):
        return [_setting(item, seen) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_setting(item, {})) for item in value)
    if isinstance(value, types.CodeType):
        return _code(value)
    if isinstance(value, types.ModuleType | type):
        return value.__name__
    if id(value) in seen:
        return "seen", seen[id(value)]
    # Only for the way down, since a temporary's id is used again.
    seen[id(value)] = len(seen)
    try:
        return _contents(value, seen)
    finally:
        del seen[id(value)]


def _contents(value: Any, seen: dict[int, int]) -> Any:
    if isinstance(value, list):
        return _setting(tuple(value), seen)
    if isinstance(value, dict):
        return _setting(tuple(value.items()), seen)
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()
    if type(value) in (Tensor, nn.Parameter):
        data = value.detach().cpu().flatten().contiguous().view(torch.uint8)
        return value.shape, value.dtype, hashlib.sha256(data.numpy().data).hexdigest()
    if isinstance(value, functools.partial):
        return _setting((value.func, value.args, value.keywords), seen)
    if isinstance(value, types.MethodType):
        return _setting((value.__func__, value.__self__), seen)
    if isinstance(value, types.FunctionType):
        inner = getattr(value, "__wrapped__", None) if _is_library(value) else _captured(value)
        return _code(value.__code__), _setting(inner, seen)
    opaque = _is_library(value) and not isinstance(value, nn.Module)
    held = None if opaque else getattr(value, "__dict__", None)
    return getattr(value, "__name__", type(value).__name__), _setting(held, seen)


def describe(model: nn.Module) -> list[Any]:
    """Each module's code, settings and tensors' forms, and the configs."""
    modules = list(model.named_modules(remove_duplicate=False))
    held = [[*module._parameters.items(), *module._buffers.items()] for _, module in modules]
    seen: dict[int, int] = {}
    for part in (*(module for _, module in modules), *(t for named in held for _, t in named)):
        seen.setdefault(id(part), len(seen))

    def settings(owner: Any, without: frozenset[str]) -> Any:
        own = vars(owner)
        return [(key, _setting(own[key], seen)) for key in sorted(own.keys() - without)]

    classes = dict.fromkeys(type(module) for _, module in modules)
    configs = {id(c): c for _, m in modules if hasattr(c := vars(m).get("config"), "__dict__")}
    return [
        [(name, type(module).__qualname__, settings(module, _UNREAD)) for name, module in modules],
        [
            (name, seen[id(t)], type(t), t.shape, t.stride(), t.dtype, t.device)
            for named in held
            for name, t in named
            if t is not None
        ],
        [[_file_of(base.__module__) for base in kind.__mro__] for kind in classes],
        [_setting(getattr(kind, "forward", None), seen) for kind in classes],
        [settings(config, _NAMES) for config in configs.values()],
    ]
