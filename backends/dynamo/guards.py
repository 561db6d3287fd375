"""Checks Dynamo's guards on a tree of modules, and that none has a new hook, in one flat pass.

Dynamo walks a tree of some hundred heap objects for each layer. A decode step has just swept the
weights through every cache, so nearly each one is a miss, and the walk takes as long as a small
model's kernels. This checks the same conditions a level at a time, where the misses overlap. It
keeps no reference to the model. A guard of any other kind, or on any other path, stays Dynamo's.

Dynamo's dict tags are as quick, but they can crash and miss a new class, so they are switched off.
"""

import collections
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.kernels import native
from fxlathe.kernels.torch_private import Path, PendingFrame, PendingGuard, tensor_check

_FEWEST = 100  # Fewer guards than this are as quick in Dynamo's tree.
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)


def flatten_guards() -> None:
    """Replaces the guards on modules, in the frame that Dynamo is compiling, if there is one."""
    frame = PendingFrame.current()
    if frame is None:
        return
    frame.guard_hooks()
    frame.skip_no_guards()
    trees: dict[Any, _Tree] = collections.defaultdict(_Tree)
    for guard in frame.guards() if frame.takes_other_guards() else ():
        trees[guard.root].take(guard, frame.value_of(guard.root))
    for root, tree in trees.items():
        if len(tree.guards) >= _FEWEST:
            reason = f"a module, weight, hook or attribute below {root.name} changed"
            frame.replace(tree.guards, functools.partial(_check_like, tree.walk()), reason)


def _check_like(walk: Any, module: nn.Module) -> Callable[[Any], bool]:
    """A test that a module passes `walk`, with weights that are like this one's."""
    match = tensor_check(walk(module))
    return lambda other: (weights := walk(other)) is not None and match(*weights)


class _Tree:
    """What some guards require of the values below one module."""

    def __init__(self) -> None:
        self.guards: list[PendingGuard] = []
        self._types: dict[Path, type | None] = {}  # None for a value that must be missing.
        self._constants: dict[Path, tuple[Any]] = {}
        self._weights: dict[int, Path] = {}

    def take(self, guard: PendingGuard, root: Any) -> None:
        """Adds `guard`, if it is of a known kind. Every value on its path must keep its type."""
        if not isinstance(root, nn.Module) or not (trail := _follow(root, guard.path)):
            return
        path, value = guard.path, trail[-1]
        if guard.kind == "NOT_PRESENT_IN_GENERIC_DICT" and isinstance(value, nn.Module):
            if guard.attribute is None or guard.attribute in vars(value):
                return
            self._types |= {(*path, None): dict, (*path, None, guard.attribute): None}
        elif guard.kind in ("CONSTANT_MATCH", "EQUALS_MATCH") and _is_constant(value):
            self._constants[path] = (value,)
        elif guard.kind == "SEQUENCE_LENGTH" and isinstance(value, dict) and not value:
            self._constants[path] = ({},)
        elif guard.kind == "TENSOR_MATCH" and guard.is_static and _is_weight(path, value):
            if self._weights.setdefault(id(value), path) != path:
                return
        elif guard.kind != "TYPE_MATCH":
            return
        self._types |= {path[:depth]: type(each) for depth, each in enumerate(trail, 1)}
        self.guards.append(guard)

    def walk(self) -> Any:
        """A function of a module that returns its weights, or None if anything else differs."""
        paths, weights = sorted(self._types, key=len), set(self._weights.values())
        numbers = {path: number for number, path in enumerate([(), *paths])}
        steps = []
        for path in paths:
            key, constant = path[-1] and sys.intern(path[-1]), self._constants.get(path, ())
            steps.append((numbers[path[:-1]], key, self._types[path], constant, path in weights))
        return native.DictWalk(steps)


def _follow(value: Any, path: Path) -> list[Any] | None:
    """The value after each step of `path`, if all lie in modules' own dicts."""
    trail = []
    for key, following in itertools.zip_longest(path, path[1:]):
        if key is None and _reads_own_dict(value, str(following)):
            value = vars(value)
        elif key is not None and type(value) is dict and key in value:
            value = value[key]
        else:
            return None
        trail.append(value)
    return trail


def _reads_own_dict(value: Any, attribute: str) -> bool:
    kind: Any = type(value)
    plain = kind.__getattribute__ is object.__getattribute__ and not hasattr(kind, attribute)
    return plain and isinstance(value, nn.Module)


def _is_constant(value: Any) -> bool:
    return type(value) in _CONSTANTS and value == value  # NaN has a guard of its own.


def _is_weight(path: Path, value: Any) -> bool:
    """Any other buffer also has guards that relate it to the inputs."""
    return type(value) is nn.Parameter or (
        type(value) is Tensor and value.dtype == torch.uint8 and str(path[-1]).endswith("_packed")
    )
