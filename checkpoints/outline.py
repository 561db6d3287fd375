"""What a model is beside its tensors: its modules' classes, hooks and attributes.

An outline maps dotted names to text. A setting, such as an epsilon, is a Python literal, and can be
put into another model. Code is named in angle brackets, and can only be compared.
"""

import ast
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from fxlathe.compression.modules import packed_weights
from fxlathe.kernels.torch_private import COMPILED_CALL, children_of, hooks_of

Outline = dict[str, str]

_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
# How and where a model runs or came from, which changes nothing that it computes.
_INCIDENTAL = {
    *vars(nn.Module()),
    *(COMPILED_CALL, "_is_torch_compile", "device", "hf_device_map", "save_pretrained"),
    *("gradient_checkpointing", "_gradient_checkpointing_func", "_is_hf_initialized"),
    *("name_or_path", "architectures", "transformers_version", "all_tied_weights_keys"),
    *("model_tags", "model_card_data", "module_kwargs", "quantization_config"),
    *("transformers_weights", "save"),
}
_WRAPPERS = ("<torch.", "<accelerate.utils.")
_BRACKETS: dict[type, str] = {list: "[%s]", tuple: "(%s,)", set: "{%s}", dict: "{%s}"}
_DEEPEST = 6
_PATH = re.compile(r"<(?:(?:\w+|<locals>)\.)+")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _owners(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each module, and each config that one holds."""
    seen = set()
    for name, module in model.named_modules(remove_duplicate=False):
        yield name, module
        for local, value in vars(module).items():
            is_config = dataclasses.is_dataclass(value) and not isinstance(value, type)
            is_new = id(value) not in seen
            if is_config and is_new and _counts(module, local) and hasattr(value, "__dict__"):
                seen.add(id(value))
                yield _joined(name, local), value


def _counts(owner: Any, local: str) -> bool:
    if local in _INCIDENTAL or local.startswith("__") or "." in local:
        return False
    # Here a library keeps its notes on loading. The tensors tell the type.
    is_note = (local.startswith("_") or local == "dtype") and hasattr(owner, "save_pretrained")
    return not is_note or inspect.isroutine(getattr(type(owner), local, None))


def _joined(prefix: str, local: str) -> str:
    return f"{prefix}.{local}" if prefix else local


def outline_of(model: nn.Module) -> Outline:
    outline = {}
    for prefix, owner in _owners(model):
        held = dict(vars(owner))
        if isinstance(owner, nn.Module):
            held |= {local: None for local, child in children_of(owner).items() if child is None}
            if prefix:  # A lazy module changes its class as it first runs.
                outline[prefix] = _code(getattr(type(owner), "cls_to_become", None) or type(owner))
            hooks = map(_code, hooks_of(owner))
            # transformers' own only record outputs, and it adds them again when it needs them.
            if foreign := [hook for hook in hooks if not hook.startswith("<transformers.")]:
                outline[_joined(prefix, "<hooks>")] = " ".join(foreign)
        for local, value in held.items():
            if _counts(owner, local) and not _is_own_method(owner, local, value):
                text = str(value) if isinstance(value, torch.dtype) else _text(value, 0)
                if text is not None:
                    outline[_joined(prefix, local)] = text
    for name in packed_weights(model):
        del outline[f"{name}_layout"], outline[f"{name}_dtype"]
    return outline


def _is_own_method(owner: Any, local: str, value: Any) -> bool:
    """Also behind `torch.compile`, or behind the autocast that mixed-precision training leaves."""
    own = getattr(type(owner), local, None)
    while callable(own) and value is not None:
        if (value := getattr(value, "__func__", value)) is own:
            return True
        code = _code(value if inspect.isfunction(value) else type(value))
        value = getattr(value, "__wrapped__", None) if code.startswith(_WRAPPERS) else None
    return False


def _code(value: Any) -> str:
    if isinstance(value, functools.partial):
        return _code(value.func)
    function = getattr(value, "__func__", value)
    if inspect.isfunction(function):  # Its code's own name, which `functools.wraps` cannot hide.
        return f"<{function.__globals__.get('__name__')}.{function.__code__.co_qualname}>"
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"<{getattr(named, '__module__', None)}.{named.__qualname__}>"


def _text(value: Any, depth: int) -> str | None:
    """None for what is neither a setting nor code, such as a logger or a cache of tensors."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if isinstance(value, enum.Enum):
        return f"<{value.name}>"
    if isinstance(value, np.ndarray):
        return f"<array {hashlib.sha256(value.tobytes()).hexdigest()[:16]}>"
    if type(value) is float and not math.isfinite(value):
        return repr(value).replace("inf", "1e999").replace("nan", "<nan>")
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if type(value) in (*_BRACKETS, torch.Size) and depth < _DEEPEST:
        return _container(tuple(value) if type(value) is torch.Size else value, depth + 1)
    if isinstance(value, nn.Module) or hasattr(value, "save_pretrained"):
        return None
    is_code = callable(value) if depth == 0 else inspect.isroutine(value)
    return _code(value) if is_code else None


def _container(value: Any, depth: int) -> str | None:
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    texts = [text for part in parts if (text := _text(part, depth)) is not None]
    if len(texts) < len(parts):
        return None
    if isinstance(value, dict):
        texts = list(map("{}: {}".format, texts, texts[len(value) :]))
    joined = ", ".join(sorted(texts) if isinstance(value, set) else texts)
    return _BRACKETS[type(value)] % joined if value else repr(value)


def settings_in(outline: Outline) -> dict[str, Any]:
    """The values of all that is not code."""
    settings = {}
    for name, text in outline.items():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            settings[name] = _DTYPES[text] if text in _DTYPES else ast.literal_eval(text)
    return settings


def differences(saved: Outline, model: nn.Module) -> Outline:
    """The settings of `saved` that `model` lacks or has otherwise."""
    own = outline_of(model)
    differing = {name: text for name, text in saved.items() if own.get(name) != text}
    # A config's file sorts the keys of its dicts, which changes only their text.
    ours = settings_in({name: own[name] for name in differing.keys() & own.keys()})
    theirs = settings_in(differing).items()
    return {name: saved[name] for name, value in theirs if name not in ours or ours[name] != value}


def apply_settings(saved: Outline, model: nn.Module) -> None:
    owners = dict(_owners(model)) if saved else {}
    for name, value in settings_in(saved).items():
        prefix, _, local = name.rpartition(".")
        owner = owners.get(prefix)
        if owner is None or not _counts(owner, local):
            continue
        if value is None and isinstance(owner, nn.Module) and local in children_of(owner):
            setattr(owner, local, None)
        else:
            vars(owner)[local] = value


def other_code(saved: Outline, model: nn.Module, *, paths: bool) -> str | None:
    """The first place where `model`, even with the settings of `saved`, would run other code.

    Without `paths`, code goes by its bare name: a class may have moved from a script to a module.
    """
    own, owners = outline_of(model), dict(_owners(model))
    for name in {**saved, **own}:
        theirs, ours = saved.get(name, "absent"), own.get(name, "absent")
        if theirs == ours or (not paths and _PATH.sub("<", theirs) == _PATH.sub("<", ours)):
            continue
        prefix, _, local = name.rpartition(".")
        if local == "<hooks>":
            if name in saved:
                return f"{prefix or 'the model'} has the forward hook {theirs}"
        elif any(name in side and not settings_in({name: side[name]}) for side in (saved, own)):
            # What neither the constructor nor the class knows is run only by a container.
            owner = owners.get(prefix)
            if name in own or hasattr(type(owner), local) or isinstance(owner, _CONTAINERS):
                return f"{name} is {theirs} in place of {ours}"
    return None
