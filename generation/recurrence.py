"""Finds a model's recurrent state by running it, and traces the modules that carry it.

A recurrent module has one path for a single token and another for a prompt, whose loops fix the
length of a trace. So only the first is traced, with the tokens folded into the batch, and with each
state between `carry_in` and `carry_out`. A pass then makes a scan of that.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxlathe.generation import probe
from fxlathe.generation.errors import NeedsValuesError, UntraceableError
from fxlathe.generation.paths import Path, set_at, tensors_in, value_at
from fxlathe.generation.stand_ins import OTHER_STATE, PARTS, layers_of, stand_in
from fxlathe.kernels.carry import carry_in, carry_out
from fxlathe.kernels.torch_private import CHILDREN, TorchDispatchMode, tree_leaves, tree_map_only

Visit = tuple[str, int]
"""A module's name, and how often the step has called it before."""

_ROWS, _TOKENS = 2, 3
# The two paths differ in rounding, which an integer layer between them can magnify.
_ROUNDING = 0.05
_LOUD = 8  # Scales the inputs, so that they reach a limit that only one path has.


@contextlib.contextmanager
def _visiting(
    model: nn.Module, enter: Callable[..., Any], leave: Callable[..., Any]
) -> Iterator[None]:
    """Calls `enter(visit, args, kwargs)` and `leave(visit, output)`, as hooks of every module."""
    counts, stack = collections.Counter[str](), list[Visit]()

    def before(name: str, _: nn.Module, *inputs: Any) -> Any:
        stack.append((name, counts[name]))
        counts[name] += 1
        return enter(stack[-1], *inputs)

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            pre_hook = functools.partial(before, name)
            hooks.enter_context(module.register_forward_pre_hook(pre_hook, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(lambda *x: leave(stack.pop(), x[2])))
        yield


def _token_axis(x: Tensor, rows: Any, tokens: Any) -> int | None:
    """Of a tensor with a value for each row and token. A mask over the past has no such axis."""
    axes = [axis for axis in range(1, x.dim()) if statically_known_true(x.shape[axis] == tokens)]
    others = (size for axis, size in enumerate(x.shape[1:], 1) if axis not in axes[:1])
    fits = axes and any(statically_known_true(x.shape[0] == size) for size in (rows, 1))
    return axes[0] if fits and all(type(size) is int for size in others) else None


def _first_axis(inputs: Any, rows: Any, tokens: Any) -> int:
    axes = (_token_axis(x, rows, tokens) for x in tree_leaves(inputs) if isinstance(x, Tensor))
    return next(filter(None, axes), 1)


@dataclasses.dataclass
class Recurrence:
    carried: list[Any] = dataclasses.field(default_factory=list)
    """As in `Form`."""
    owners: dict[Visit, list[int]] = dataclasses.field(default_factory=dict)
    """The calls that carry state, each with the places of its tensors in `carried`."""
    one_token: str | None = None
    """Why those calls cannot take the tokens of a prompt as a batch."""

    @contextlib.contextmanager
    def carrying(
        self, model: nn.Module, cache: Any, states: list[Tensor], rows: Any, tokens: Any
    ) -> Iterator[None]:
        """For one step of the model."""
        root, paths = {"cache": cache, "model": model}, [path for path, *_ in self.carried]
        found, axes = [value_at(root, path) for path in paths], list[int]()
        folds = isinstance(tokens, torch.SymInt)

        def fold(x: Tensor) -> Tensor:
            if (axis := _token_axis(x, rows, tokens)) is None:
                return x
            return x.expand(rows, *x.shape[1:]).movedim(axis, 1).flatten(0, 1).unsqueeze(axis)

        def unfold(x: Tensor) -> Tensor:
            axis = axes[-1]
            if x.dim() <= axis or not statically_known_true(x.shape[0] == rows * tokens):
                return x
            return (
                x.squeeze(axis).reshape(rows, tokens, *x.squeeze(axis).shape[1:]).movedim(1, axis)
            )

        def enter(visit: Visit, *inputs: Any) -> Any:
            for index in self.owners.get(visit, ()):
                set_at(root, paths[index], carry_in(states[index], tokens))
            if folds and visit in self.owners:
                axes.append(_first_axis(inputs, rows, tokens))
                return tree_map_only(Tensor, fold, inputs)
            return None

        def leave(visit: Visit, output: Any) -> Any:
            for index in self.owners.get(visit, ()):
                carry_out(states[index], value_at(root, paths[index]), tokens)
            return tree_map_only(Tensor, unfold, output) if folds and visit in self.owners else None

        try:
            with _visiting(model, enter, leave) if paths else contextlib.nullcontext():
                yield
        finally:
            for path, value in zip(paths, found, strict=True):
                set_at(root, path, value)


def _held(model: nn.Module, cache: Any) -> dict[Path, Tensor]:
    """Every tensor that could be a state: one with a value for each row, but no weight or key."""
    found = dict(tensors_in(cache, PARTS, ("cache",)))
    for name, module in model.named_modules():
        home = ("model", *(key for part in name.split(".") if part for key in (CHILDREN, part)))
        own = {key: value for key, value in vars(module).items() if isinstance(value, Tensor)}
        found |= tensors_in(own, (), home)
    return {path: x for path, x in found.items() if x.shape[:1] == (_ROWS,)}


def _is_entries(path: Path) -> bool:
    return path[0] == "cache" and (path[-1] in ("keys", "values") or "compressed_states" in path)


class _Touches(TorchDispatchMode):
    """For each of some tensors, the calls that enclose every op on it in one step."""

    def __init__(self, tensors: dict[Path, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._paths = {x.untyped_storage(): path for path, x in tensors.items()}
        self.stack: list[Visit] = []
        self.enclosing: dict[Path, list[Visit]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in tree_leaves((args, kwargs)):
            if isinstance(x, Tensor) and (path := self._paths.get(x.untyped_storage())):
                known = self.enclosing.get(path, self.stack)
                self.enclosing[path] = [
                    a for a, b in zip(known, self.stack, strict=False) if a == b
                ]
        return op(*args, **(kwargs or {}))

    def enter(self, visit: Visit, *_: Any) -> None:
        self.stack.append(visit)

    def leave(self, *_: Any) -> None:
        self.stack.pop()


def _prompt(model: nn.Module) -> tuple[Tensor, Tensor, Tensor]:
    ids, _, mask = probe.inputs(_ROWS, 0, _TOKENS, probe.device_of(model))
    mask[0, 0] = 0
    return ids, (mask.cumsum(1) - 1).clamp(0), mask


def find_recurrence(
    model: nn.Module, call: Callable[..., Any], empty: Any, runs: bool, one_token: str | None
) -> tuple[Any, Recurrence]:
    """A cache that has read a few tokens, and the recurrence. Any needs a model that `runs`."""
    cache, before = copy.deepcopy(empty), _held(model, None)
    call(model, *_prompt(model), cache)
    held = {path: x for path, x in _held(model, cache).items() if x is not before.get(path)}
    if all(map(_is_entries, held)):
        return cache, Recurrence(one_token=one_token)
    shapes, touches = {path: x.shape for path, x in held.items()}, _Touches(held)
    with touches, _visiting(model, touches.enter, touches.leave):
        call(model, *probe.inputs(_ROWS, _TOKENS, 1, probe.device_of(model)), cache)
    after, recurrence = _held(model, cache), Recurrence(one_token=one_token)
    paths = [
        p for p in held if not _is_entries(p) and (p[0] == "cache" or after.get(p) is not held[p])
    ]
    if any(path not in after or after[path].shape != shapes[path] for path in paths):
        raise UntraceableError(OTHER_STATE)
    if not all(map(touches.enclosing.get, paths)):
        raise UntraceableError(probe.HIDDEN_STATE)
    if paths and not runs:
        raise NeedsValuesError("only a real run shows whether its recurrence can be folded")
    innermost = {touches.enclosing[path][-1] for path in paths}
    for index, path in enumerate(paths):
        owner = next(visit for visit in touches.enclosing[path] if visit in innermost)
        recurrence.owners.setdefault(owner, []).append(index)
        recurrence.carried.append([path, list(shapes[path][1:]), after[path].dtype])
    if any(innermost & {*stack} for path, stack in touches.enclosing.items() if _is_entries(path)):
        recurrence.one_token = "one of its modules has both a recurrence and attention"
    elif paths and not one_token and not _reads_alike(model, call, empty, cache, recurrence):
        recurrence.one_token = "it reads a prompt otherwise than token by token"
    return cache, recurrence


def _reads_alike(
    model: nn.Module, call: Callable[..., Any], empty: Any, used: Any, recurrence: Recurrence
) -> bool:
    """Whether each owner gives, from zeros and token by token, what it gives for a prompt."""
    cache, inputs, outputs = copy.deepcopy(empty), dict[Visit, Any](), dict[Visit, Any]()

    def louder(x: Tensor) -> Tensor:
        return x * _LOUD if x.is_floating_point() and _token_axis(x, _ROWS, _TOKENS) else x

    def enter(visit: Visit, *given: Any) -> Any:
        if visit not in recurrence.owners:
            return None
        inputs[visit] = tree_map_only(Tensor, louder, given)
        return tree_map_only(Tensor, torch.clone, inputs[visit])

    def leave(visit: Visit, output: Any) -> None:
        if visit in recurrence.owners:
            outputs[visit] = tree_leaves(output)[0].clone()

    with _visiting(model, enter, leave):
        call(model, *_prompt(model), cache)
    theirs = [value_at({"cache": cache, "model": model}, path) for path, *_ in recurrence.carried]
    count = len(layers_of(used)[0])
    for visit, indices in recurrence.owners.items():
        states, steps = {i: torch.zeros_like(theirs[i]) for i in indices}, []
        for token in range(_TOKENS):

            def at_token(x: Tensor, token: int = token) -> Tensor:
                axis = _token_axis(x, _ROWS, _TOKENS)
                return x if axis is None else x.narrow(axis, token, 1).clone()

            # As in a folded call, every token finds the same length in the cache.
            ours = stand_in(used, _TOKENS, _TOKENS, [[]] * count, [0] * count)
            root, paths = (
                {"cache": ours, "model": model},
                {i: recurrence.carried[i][0] for i in indices},
            )
            for index, path in paths.items():
                set_at(root, path, states[index])
            given = tree_map_only(Tensor, at_token, inputs[visit])
            args, kwargs = _with_cache(given, ours)
            steps.append(tree_leaves(model.get_submodule(visit[0])(*args, **kwargs))[0])
            states = {index: value_at(root, path) for index, path in paths.items()}
        output = torch.cat(steps, _first_axis(inputs[visit], _ROWS, _TOKENS))
        if not all(
            map(_close, (output, *states.values()), (outputs[visit], *(theirs[i] for i in indices)))
        ):
            return False
    return True


def _with_cache(inputs: Any, cache: Any) -> Any:
    return tree_map_only(type(cache), lambda _: cache, inputs)


def _close(ours: Tensor, theirs: Tensor) -> bool:
    """Head by head where there are heads, since a small one would hide behind the others."""
    if ours.shape != theirs.shape:
        return False
    pair = (ours.double() - theirs.double(), theirs.double())
    error, size = (x.flatten(2 if x.dim() > 3 else 1).norm(dim=-1) for x in pair)
    return bool((error <= _ROUNDING * size).all())
