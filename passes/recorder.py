"""Finds the aten ops behind one Python-level call, by running it on fake tensors.

It records what `make_fx(pre_dispatch=True)` would, without the cost of a graph module per call.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxlathe.kernels.torch_private import OpOverload, TorchDispatchMode
from fxlathe.passes.values import UnknownValueError, Values

aten = torch.ops.aten

Definitions = Mapping[Any, Callable[..., Any]]


@dataclasses.dataclass(frozen=True)
class Slot:
    """A tensor by its place: the inputs come first, then the results of the steps."""

    index: int
    item: int | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """What a definition made with `torch.tensor`."""

    tensor: Tensor


@dataclasses.dataclass(frozen=True)
class Step:
    op: OpOverload
    args: Any
    kwargs: Any
    value: Any


@dataclasses.dataclass(frozen=True)
class Recording:
    steps: list[Step]
    result: Any

    @functools.cached_property
    def writes(self) -> bool:
        return any(step.op._schema.is_mutable for step in self.steps)


def map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    """Like `fx.node.map_aggregate`, with plain lists and tuples as its result."""
    if isinstance(tree, list):
        return [map_leaves(item, function) for item in tree]
    if isinstance(tree, tuple):
        return tuple(map_leaves(item, function) for item in tree)
    if isinstance(tree, dict):
        return {key: map_leaves(item, function) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_leaves((tree.start, tree.stop, tree.step), function))
    return function(tree)


class _Recorder(TorchDispatchMode):
    def __init__(self, values: Values, inputs: Sequence[Any], definitions: Definitions) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._definitions = definitions
        self.values, self.steps = values, list[Step]()
        self._count = 0
        self._made: Slot | None = None
        self._slots: dict[int, tuple[Tensor, Slot]] = {}
        self._excluded = torch._C._dispatch_tls_local_exclude_set()
        for value in inputs:
            self._number(value)

    def _number(self, value: Any) -> None:
        items = enumerate(value) if isinstance(value, (tuple, list)) else [(None, value)]
        for item, tensor in items:
            if isinstance(tensor, Tensor):
                self._slots[id(tensor)] = tensor, Slot(self._count, item)
        self._count += 1

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # Below autograd, a composite op such as `linear` reaches the recorder whole.
        with torch._C._AutoDispatchBelowADInplaceOrView(), self:
            yield

    def slot(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._slots:
            raise UnknownValueError
        return self._slots[id(value)][1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if op in self._definitions:
            included = torch._C._dispatch_tls_local_include_set()
            with torch._C._ForceDispatchKeyGuard(included, self._excluded), self.recording():
                return self._definitions[op](*args, **kwargs)
        if op is aten.lift_fresh.default and self._definitions:
            value, self._made = self.values.fake(args[0]), Slot(self._count)
            self.steps.append(Step(aten.lift_fresh_copy.default, (Constant(args[0]),), {}, value))
            self._number(result := self.values.stand_in(value))
            return result
        if torch.Tag.data_dependent_output in op.tags:
            raise UnknownValueError
        slots = map_leaves((args, kwargs), self.slot)
        if op in (aten.detach.default, aten.detach_.default) and slots[0][0] == self._made:
            # Python's factory functions detach their result because this recorder holds it.
            result = op(*args)
            self._slots[id(result)] = result, slots[0][0]
            return result
        self._made = Slot(self._count) if "pin_memory" in kwargs else None
        # With the caller's dispatch keys back, a composite op decomposes as it does in eager mode.
        included = torch._C._dispatch_tls_local_include_set()
        with torch._C._ForceDispatchKeyGuard(included, self._excluded):
            result = self.values.call(op, args, kwargs)
            value = self.values.stand_in(result)
        self.steps.append(Step(op, slots[0], slots[1], value))
        self._number(result)
        return result


def record(
    values: Values,
    function: Callable[..., Any],
    arguments: Any,
    inputs: Sequence[fx.Node],
    definitions: Definitions | None = None,
) -> Recording | None:
    """The ops that `function` runs on `arguments`, or None if they cannot stand for the call."""
    # Whatever goes wrong here, the call itself stays in the graph and is as right as it was.
    with contextlib.suppress(Exception), values.running():
        stand_ins = {node: values.stand_in(node.meta["val"]) for node in inputs}
        args, kwargs = map_leaves(
            arguments, lambda leaf: stand_ins[leaf] if isinstance(leaf, fx.Node) else leaf
        )
        recorder = _Recorder(values, list(stand_ins.values()), definitions or {})
        with recorder.recording():
            result = function(*args, **kwargs)
        if not hasattr(result, "_fields") and not hasattr(result, "n_fields"):
            return Recording(recorder.steps, map_leaves(result, recorder.slot))
    return None
