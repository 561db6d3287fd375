"""Describes all that a module holds, to tell which modules run the same code in the same way."""

import collections
import functools
import types
from typing import Any

import torch
from torch import Tensor, nn

_LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.device)


def _is_plain_module(kind: type) -> bool:
    """Whether all of its state is in its `__dict__`."""
    if not issubclass(kind, nn.Module) or issubclass(kind, (list, dict)):
        return False
    return not any(vars(each).get("__slots__") for each in kind.__mro__)


class Likeness:
    """Modules with equal keys differ only in their tensors' values and in their `numbers`."""

    def __init__(self, module: nn.Module) -> None:
        self.objects: list[Any] = []
        """Its modules, tensors and containers, in an order that follows from the key."""
        self.positions: dict[int, int] = {}
        """By the `id` of each of those."""
        self.numbers: list[tuple[str, int]] = []
        """The name and the value of each attribute that is an int, such as a layer's index."""
        self.key = self._describe(module)

    def differences(self, other: "Likeness") -> set[str]:
        """The names of the numbers that differ from those of a module with the same key."""
        pairs = zip(self.numbers, other.numbers, strict=True)
        return {ours[0] for ours, theirs in pairs if ours != theirs}

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in _LITERALS:
            return repr(value)
        if kind is tuple:
            return kind, *map(self._describe, value)
        if kind is types.MethodType:
            owner = id(value.__self__)
            return kind, id(value.__func__), self.positions.get(owner, owner)
        if id(value) in self.positions:
            return "again", self.positions[id(value)]
        is_plain = kind in (Tensor, nn.Parameter)
        is_tensor = is_plain and value.layout == torch.strided and not value.is_nested
        is_container = kind in (list, set, dict, collections.OrderedDict)
        is_partial = kind is functools.partial and not vars(value)
        if not (is_container or is_tensor or is_partial or _is_plain_module(kind)):
            return id(value)
        self.positions[id(value)] = len(self.objects)
        self.objects.append(value)
        if is_partial:
            return kind, self._describe((value.func, value.args, value.keywords))
        if is_container:
            items = value.items() if isinstance(value, dict) else value
            return kind, *map(self._describe, items)
        if is_tensor:
            # Dynamo marks the tensors that it has met.
            extras = tuple(x for x in vars(value).items() if x[0] != "_dynamo_static_input_type")
            form = value.dtype, value.device, value.shape, value.stride(), value.requires_grad
            return kind, form, value.grad is None, self._describe(extras)
        return kind, *(self._attribute(name, each) for name, each in vars(value).items())

    def _attribute(self, name: str, value: Any) -> Any:
        if type(value) is not int:
            return name, self._describe(value)
        self.numbers.append((name, value))
        return name
