"""Checks Dynamo's guards on a tree of modules, and that none has a new hook, in one flat pass.

Dynamo walks a tree of some hundred heap objects for each layer. A decode step has just swept the
weights through every cache, so nearly each one is a miss, and the walk takes as long as a small
model's kernels. This checks the same conditions a level at a time, where the misses overlap. It
keeps no reference to the model. A guard of any other kind, or on any other path, stays Dynamo's.
"""

import collections
import dataclasses
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.kernels import native, torch_private
from fxlathe.kernels.torch_private import PendingGuard

_Path = tuple[str | None, ...]
"""From a variable to a value: None takes a module's `__dict__`, and a string takes an item."""

_Root = tuple[str, int | None]
"""A variable, and an index if it holds the module in a tuple, as a decorator's `*args` does."""

_FEWEST = 100  # Fewer guards than this are as quick in Dynamo's tree.
_SOURCE = re.compile(r"L\['(\w+)'\](?:\[(\d+)\])?((?:\.\w+|\['[\w.-]+'\])+)")
_STEP = re.compile(r"\.(\w+)|\['([\w.-]+)'\]")
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
_ABSENT = object()


@dataclasses.dataclass
class _Facts:
    """The values that guards read below one module, and what must hold for each."""

    values: dict[_Path, Any] = dataclasses.field(default_factory=dict)
    constants: set[_Path] = dataclasses.field(default_factory=set)
    empty: set[_Path] = dataclasses.field(default_factory=set)
    tensors: dict[int, _Path] = dataclasses.field(default_factory=dict)
    guards: list[PendingGuard] = dataclasses.field(default_factory=list)

    def take(self, guard: PendingGuard, trail: dict[_Path, Any]) -> None:
        """Adds `guard`, if it is of a known kind. `trail` has the values on the way to its own."""
        path, value = next(reversed(trail.items()))
        if guard.kind == "NOT_PRESENT_IN_GENERIC_DICT" and isinstance(value, nn.Module):
            if guard.attribute is None or guard.attribute in vars(value):
                return
            trail = {**trail, (*path, None): vars(value), (*path, None, guard.attribute): _ABSENT}
        elif guard.kind in ("CONSTANT_MATCH", "EQUALS_MATCH") and _is_constant(value):
            self.constants.add(path)
        elif guard.kind == "SEQUENCE_LENGTH" and isinstance(value, dict) and not value:
            self.empty.add(path)
        elif guard.kind == "TENSOR_MATCH" and guard.is_static and _is_weight(path, value):
            if self.tensors.setdefault(id(value), path) != path:
                return
        elif guard.kind != "TYPE_MATCH":
            return
        self.values.update(trail)
        self.guards.append(guard)


def _is_constant(value: Any) -> bool:
    return type(value) in _CONSTANTS and value == value  # NaN has a guard of its own.


def _is_weight(path: _Path, value: Any) -> bool:
    """Any other buffer also has guards that relate it to the inputs."""
    return type(value) is nn.Parameter or (
        type(value) is Tensor and value.dtype == torch.uint8 and str(path[-1]).endswith("_packed")
    )


def _follow(value: Any, steps: str) -> dict[_Path, Any] | None:
    """The values along `steps`, if all lie in modules' own dicts."""
    path: _Path = ()
    trail = {}
    for attribute, key in _STEP.findall(steps):
        if attribute:
            if not isinstance(value, nn.Module) or not _reads_own_dict(type(value), attribute):
                return None
            path, value = (*path, None), vars(value)
            trail[path] = value
        if type(value) is not dict or (attribute or key) not in value:
            return None
        path, value = (*path, attribute or key), value[attribute or key]
        trail[path] = value
    return trail


def _reads_own_dict(kind: type, attribute: str) -> bool:
    plain: Any = object.__getattribute__
    return kind.__getattribute__ is plain and not hasattr(kind, attribute)


class _FlatCheck:
    """Says whether the facts hold below a module. Every value on the way must keep its type."""

    def __init__(self, facts: _Facts) -> None:
        paths, weights = sorted(facts.values, key=len), set(facts.tensors.values())
        places = {path: place for place, path in enumerate([(), *paths])}
        steps = []
        for path in paths:
            value, key = facts.values[path], path[-1] and sys.intern(path[-1])
            kind = None if value is _ABSENT else type(value)
            constant = (value,) if path in facts.constants else ({},) if path in facts.empty else ()
            steps.append((places[path[:-1]], key, kind, constant, path in weights))
        self._walk = native.DictWalk(steps)
        self._match = torch_private.tensor_check([facts.values[p] for p in paths if p in weights])

    def __call__(self, root: Any) -> bool:
        weights = self._walk(root)
        return weights is not None and self._match(*weights)


def _gather(guards: Sequence[PendingGuard], variables: Mapping[str, Any]) -> dict[_Root, _Facts]:
    facts: dict[_Root, _Facts] = collections.defaultdict(_Facts)
    for guard in guards:
        if (source := _SOURCE.fullmatch(guard.source)) is None:
            continue
        root, index = variables.get(source[1]), int(source[2]) if source[2] else None
        if index is not None:
            root = root[index] if type(root) is tuple else None
        if isinstance(root, nn.Module) and (trail := _follow(root, source[3])):
            facts[source[1], index].take(guard, trail)
    return facts


def flatten_guards() -> None:
    """Replaces the guards on modules, in the frame that Dynamo is compiling, if there is one."""
    frame = torch_private.PendingFrame.current()
    if frame is None:
        return
    frame.guard_hooks()
    if not frame.takes_other_guards():
        return
    for (variable, index), facts in _gather(frame.guards(), frame.variables).items():
        if len(facts.guards) >= _FEWEST:
            reason = f"a module, weight, hook or attribute below {variable} changed"
            frame.replace(facts.guards, variable, index, _once(facts), reason)


def _once(facts: _Facts) -> Callable[[], _FlatCheck]:
    """Builds the check when Dynamo builds its own, and then lets go of the model."""
    waiting, built = [facts], []

    def build() -> _FlatCheck:
        if waiting:
            built.append(_FlatCheck(waiting.pop()))
        return built[0]

    return build
