"""Finds the aten ops behind one Python-level call, by running it on fake tensors.

It records what `make_fx(pre_dispatch=True)` would, without the cost of a graph module per call.
"""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxlathe.kernels.torch_private import TorchDispatchMode, below_autograd, saved_dispatch_keys
from fxlathe.passes.program import Program
from fxlathe.passes.values import SYMBOLIC, UnknownValueError, Values

aten = torch.ops.aten

Definitions = Mapping[Any, Callable[..., Any]]

_LITERALS = (
    *(type(None), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Recording(NamedTuple):
    program: Program
    """Takes the nodes among the call's arguments, and then `captured`."""
    captured: list[Any]
    """The symbolic numbers that the ops read, and what a definition made with `torch.tensor`."""
    values: list[Any]
    """The fake result of each op."""


class _Recorder(TorchDispatchMode):
    def __init__(self, values: Values, inputs: Sequence[Any], definitions: Definitions) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._values, self._definitions = values, definitions
        self._graph, self._captured = fx.Graph(), list[Any]()
        self._callers_keys = saved_dispatch_keys()
        self._made: Any = None
        self._in_definition = False
        # By its id, each tensor, the node that gave it, and its index if that gave several.
        self._sources: dict[int, tuple[Tensor, fx.Node, int | None]] = {}
        for value in inputs:
            self._note(self._graph.placeholder("input"), value)

    def _note(self, node: fx.Node, result: Any) -> fx.Node:
        items = enumerate(result) if isinstance(result, (tuple, list)) else [(None, result)]
        self._sources |= {id(x): (x, node, item) for item, x in items if isinstance(x, Tensor)}
        return node

    def _add(self, op: Any, args: Any, kwargs: Any, result: Any) -> fx.Node:
        node = self._graph.call_function(op, args, kwargs)
        node.meta["val"] = self._values.stand_in(result)  # A later op may reshape it in place.
        return self._note(node, result)

    def _capture(self, value: Any) -> fx.Node:
        self._captured.append(value)
        return self._graph.placeholder("captured")

    def _argument(self, value: Any) -> Any:
        if isinstance(value, _LITERALS):
            return value
        if isinstance(value, SYMBOLIC):
            return self._capture(value)
        if id(value) not in self._sources:
            raise UnknownValueError
        _, node, item = self._sources[id(value)]
        return node if item is None else self._add(operator.getitem, (node, item), {}, value)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if op in self._definitions:
            self._in_definition = True
            with self._callers_keys(), below_autograd(), self:
                return self._definitions[op](*args, **kwargs)
        if self._in_definition and op is aten.lift_fresh.default:
            # No definition writes to its constants, so they need no copy.
            self._made = self._note(self._capture(args[0]), result := self._values.fake(args[0]))
            return result
        if self._in_definition and op is aten.to.dtype and args[1:] == (args[0].dtype,):
            return args[0]
        if torch.Tag.data_dependent_output in op.tags:
            raise UnknownValueError
        given, named = fx.node.map_aggregate((args, kwargs), self._argument)
        if op in (aten.detach.default, aten.detach_.default) and given[0] is self._made:
            # Python's factory functions detach their result because this recorder holds it.
            self._note(self._made, result := op(*args))
            return result
        # With the caller's dispatch keys back, a composite op decomposes as it does in eager mode.
        with self._callers_keys():
            result = self._values.call(op, args, kwargs)
            node = self._add(op, given, named, result)
        self._made = node if "pin_memory" in kwargs else None
        return result

    def recording(self, result: Any) -> Recording:
        result = fx.node.map_aggregate(result, self._argument)
        values = [node.meta["val"] for node in self._graph.nodes if node.op == "call_function"]
        return Recording(Program.of(self._graph.nodes, result), self._captured, values)


def record(
    values: Values,
    function: Callable[..., Any],
    arguments: Any,
    inputs: Sequence[fx.Node],
    definitions: Definitions,
) -> Recording | None:
    """The ops that `function` runs on `arguments`, or None if they cannot stand for the call."""
    # Whatever goes wrong here, the call itself stays in the graph and is as right as it was.
    with contextlib.suppress(Exception), values.running():
        stand_ins = {node: values.stand_in(node.meta["val"]) for node in inputs}
        args, kwargs = fx.map_arg(arguments, stand_ins.__getitem__)
        recorder = _Recorder(values, list(stand_ins.values()), definitions)
        # Below autograd, a composite op such as `linear` reaches the recorder whole.
        with below_autograd(), recorder:
            result = function(*args, **kwargs)
        if not hasattr(result, "_fields") and not hasattr(result, "n_fields"):
            return recorder.recording(result)
    return None
