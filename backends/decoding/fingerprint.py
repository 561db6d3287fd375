"""Digests of everything that a traced step depends on, apart from the values of weights."""

import functools
import hashlib
import sys
import types
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.kernels import native

_MODULE_INTERNALS = frozenset({*vars(nn.Module()), "_compiled_call_impl"} - {"training"})
_CONFIG_NOISE = ("_name_or_path", "_commit_hash", "name_or_path")
_SOURCES = ("backends", "passes", "sharding_prop", "kernels")
_PLAIN = (bool, int, float, str, torch.dtype, torch.device, type(None))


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
    constants = [_code(c) if isinstance(c, types.CodeType) else _setting(c) for c in code.co_consts]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()


def _setting(value: Any) -> Any:
    """The same in every process. Of an object that it cannot look into, only the type."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_setting(item)) for item in value)
    if isinstance(value, dict):
        return [(str(key), _setting(item)) for key, item in value.items()]
    if type(value) is Tensor:
        data = value.detach().cpu().flatten().contiguous().view(torch.uint8)
        return value.shape, value.dtype, hashlib.sha256(data.numpy().data).hexdigest()
    if isinstance(value, functools.partial):
        return _setting((value.func, value.args, value.keywords))
    if isinstance(value, types.FunctionType | types.MethodType):
        return _code(value.__code__), _setting(getattr(value, "__wrapped__", None))
    return getattr(value, "__name__", type(value).__name__)


def _tensors(named: Iterable[tuple[str, Tensor | None]], seen: dict[int, int]) -> list[Any]:
    return [
        (name, seen.setdefault(id(t), len(seen)), type(t), t.shape, t.stride(), t.dtype, t.device)
        for name, t in named
        if t is not None
    ]


def describe(model: nn.Module) -> list[Any]:
    """Each module's code, settings and tensors' forms, and the configs."""
    described: list[Any] = []
    seen: dict[int, int] = {}
    classes: dict[type, int] = {}
    configs: dict[int, Any] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        own = vars(module)
        settings = [
            (key, _setting(own[key]))
            for key in sorted(own.keys() - _MODULE_INTERNALS)
            if key not in _CONFIG_NOISE
        ]
        tensors = _tensors([*module._parameters.items(), *module._buffers.items()], seen)
        described.append((name, classes.setdefault(type(module), len(classes)), settings, tensors))
        if hasattr(config := own.get("config"), "__dict__"):
            configs[id(config)] = config
    for kind in classes:
        files = [_file_of(base.__module__) for base in kind.__mro__]
        described.append((kind.__qualname__, files, _setting(getattr(kind, "forward", None))))
    for config in configs.values():
        described.append(
            _setting({k: v for k, v in vars(config).items() if k not in _CONFIG_NOISE})
        )
    return described
