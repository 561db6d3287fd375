"""Digests of everything that a traced step depends on, apart from the values of weights."""

import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Container, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxlathe.checkpoints.files import stamp
from fxlathe.kernels import native
from fxlathe.kernels.torch_private import COMPILED_CALL, buffers_of, parameters_of

_NAMES = frozenset({"_name_or_path", "_commit_hash", "name_or_path"})
_UNREAD = _NAMES | {*vars(nn.Module()), COMPILED_CALL} - {"training"}
_FOLDERS = "generation backends checkpoints compression sharding_prop passes formats kernels"
_PLAIN: tuple[type, ...] = (type(None), bool, int, float, complex, str, bytes, range, slice)
_PLAIN += (torch.dtype, torch.device, enum.Enum)
_PLAIN_TYPES = frozenset(_PLAIN)
_LIBRARIES = frozenset({"torch", "transformers", "peft", "numpy", "kernels", "fxlathe"})
_HOLDERS = ("types", "argparse")  # Their namespaces hold a user's settings.
# What these leave in an object is described instead. Dynamo patches them as it starts.
_CONSTRUCTORS = ("__init__", "__setstate__")


@functools.cache
def _software() -> list[Any]:
    # Files, not fxlathe's version, since a checkout changes under one version.
    here = Path(__file__).parent
    folders = (here.with_name(name) for name in _FOLDERS.split())
    sources = sorted(path for folder in folders for path in folder.rglob("*.py"))
    files = [stamp(path) for path in (*sources, native.LIBRARY)]
    return [files, torch.__version__, version("transformers")]


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr((_software(), parts)).encode()).hexdigest()


@functools.cache
def _code(code: types.CodeType) -> str:
    constants = [setting(constant, {}) for constant in code.co_consts]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()


@functools.cache
def globals_read(code: types.CodeType) -> list[str]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    inner = (globals_read(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return sorted(set(own).union(*inner))


@functools.cache
def is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _LIBRARIES or (package in sys.stdlib_module_names and package not in _HOLDERS)


def _is_library(value: Any) -> bool:
    """Of a library's functions and classes, `sources` follows only what a trace has used."""
    function = inspect.isfunction(value)
    return is_library(str(value.__globals__.get("__name__") if function else value.__module__))


def _captured(function: types.FunctionType) -> list[Any]:
    """The defaults, closure and globals that a function reads."""
    cells = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            cells.append(cell.cell_contents)
    used = [function.__globals__.get(name) for name in globals_read(function.__code__)]
    return [function.__defaults__, function.__kwdefaults__, cells, used]


def members(kind: type, names: Container[str] | None = None) -> dict[str, Any]:
    """A class's own operators, and its other attributes as far as they are in `names`."""
    own = vars(kind)
    named = (x for x in own if x[:2] == "__" or names is None or x in names)
    return {
        name: own[name]
        for name in sorted(named)
        if name[:2] != "__" or (inspect.isfunction(own[name]) and name not in _CONSTRUCTORS)
    }


@functools.lru_cache(4096)
def _library_function(function: Any, code: types.CodeType) -> str:
    held = function.__defaults__, function.__kwdefaults__
    return hashlib.sha256(repr((_code(code), setting(held, {}))).encode()).hexdigest()[:16]


def setting(value: Any, seen: dict[int, int]) -> Any:
    """The same in every process. An object in `seen` goes by its number there."""
    # The common cases come first: this runs on each call.
    if type(value) in _PLAIN_TYPES:
        return value
    if type(value) is types.FunctionType and _is_library(value):
        # What a decorator wraps may be the user's, or bound to the model, so it is not cached.
        own, inner = _library_function(value, value.__code__), vars(value).get("__wrapped__")
        return own if inner is None else (own, setting(inner, seen))
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, tuple):
        return [setting(item, seen) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(setting(item, {})) for item in value)
    if isinstance(value, types.CodeType):
        return _code(value)
    if isinstance(value, types.ModuleType) or (isinstance(value, type) and _is_library(value)):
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
        return setting(tuple(value), seen)
    if isinstance(value, dict):
        return [(setting(key, seen), setting(item, seen)) for key, item in [*value.items()]]
    if isinstance(value, type):
        return value.__name__, setting((members(value), value.__bases__), seen)
    if isinstance(value, property):
        return setting(value.fget, seen)
    if isinstance(value, staticmethod | classmethod):
        return setting(value.__func__, seen)
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()
    if type(value) in (Tensor, nn.Parameter):
        data = value.detach().cpu().flatten().contiguous().view(torch.uint8)
        return value.shape, value.dtype, hashlib.sha256(data.clone().numpy().data).hexdigest()
    if isinstance(value, functools.partial):
        return setting((value.func, value.args, value.keywords), seen)
    if isinstance(value, types.MethodType):
        return setting((value.__func__, value.__self__), seen)
    if isinstance(value, types.FunctionType):
        return _code(value.__code__), setting(_captured(value), seen)
    kind = type(value)
    if not _is_library(kind) or isinstance(value, nn.Module) or dataclasses.is_dataclass(kind):
        return setting((kind, object.__getstate__(value)), seen)
    if isinstance(value, Mapping) and hasattr(kind, "register"):  # Of attention functions, say.
        return setting(dict(value), seen)
    return getattr(value, "__name__", kind.__name__)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, by each of their names."""
    return {
        f"{prefix}.{name}" if prefix else name: tensor
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (*parameters_of(module).items(), *buffers_of(module).items())
        if tensor is not None
    }


def parts_of(model: nn.Module) -> dict[int, int]:
    """Numbers a model's modules and tensors, as `seen` for `setting`."""
    parts = dict.fromkeys(map(id, (*model.modules(), *tensors_of(model).values())))
    return {key: index for index, key in enumerate(parts)}


def describe(
    model: nn.Module, seen: dict[int, int] | None = None, without: frozenset[str] = frozenset()
) -> list[Any]:
    """Each module's class, settings and tensors' forms, and the configs."""
    modules, parts = list(model.named_modules(remove_duplicate=False)), seen or parts_of(model)
    configs = {id(c): c for _, m in modules if hasattr(c := vars(m).get("config"), "__dict__")}
    parts = parts | {key: -1 - index for index, key in enumerate(configs)}

    def settings(owner: Any, without: frozenset[str]) -> Any:
        own = vars(owner)
        return [(key, setting(own[key], parts)) for key in sorted(own.keys() - without)]

    classes, unread = dict.fromkeys(type(module) for _, module in modules), _UNREAD | without
    return [
        [(name, type(module).__qualname__, settings(module, unread)) for name, module in modules],
        [
            (name, parts[id(t)], type(t), t.shape, t.stride(), t.dtype, t.device)
            for name, t in tensors_of(model).items()
        ],
        [setting((kind.__module__, kind, kind.forward), parts) for kind in classes],
        [settings(config, _NAMES) for config in configs.values()],
    ]
