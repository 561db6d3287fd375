"""How an op declares the kernel calls that run it.

A step is a function `(plan, result, *args, **kwargs)`, which gets the node's own arguments with a
`View` for each tensor and an expression for each size. It states its needs with `require`, and
adds kernel calls with `plan.call` and `plan.assign`. It runs first on trial, which shows whether
the node has a kernel and what that reads, and then on the buffers that the planner has chosen.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.views import View
from fxlathe.kernels.torch_private import schema_of
from fxlathe.passes.driver import Declined
from fxlathe.passes.fusion.nodes import require
from fxlathe.passes.values import expression

_STEPS: dict[Any, Callable[..., Any]] = {}


class Traits(NamedTuple):
    """What a step may return, for the planner to know."""

    light: bool = False
    """One cheap op: not worth a kernel if torch both gives its input and takes its result."""
    rounds: bool = False
    """Whether a float result needs its own type even as a temporary, which is otherwise float32."""
    result: View | None = None
    """For an op that writes to its first argument, the view of that which stands for its result."""
    operands: Sequence[fx.Node] = ()
    """The inputs that its kernels touch, as the trial found."""


LIGHT = Traits(light=True)
# Attention tells from a mask's type which of its values hide a key.
LIGHT_AND_ROUNDED = Traits(light=True, rounds=True)
_signature = functools.cache(inspect.signature)


def call_if_fits(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Declines an overload that has other arguments."""
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError:
        raise Declined("the kernel takes other arguments") from None
    return function(*args, **kwargs)


def step(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declares the step of `ops`, in all their overloads."""

    def declare(function: Callable[..., Any]) -> Callable[..., Any]:
        _STEPS.update({getattr(op, "overloadpacket", op): function for op in ops})
        return function

    return declare


def step_of(op: Any) -> Any:
    return _STEPS.get(getattr(op, "overloadpacket", None))


def values_of(node: fx.Node) -> list[Any]:
    value = node.meta.get("val")
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if schema_of(node.target).returns else []


def emit(plan: Builder, node: fx.Node, ys: list[View], view: Callable[[fx.Node], View]) -> Traits:
    def operand(source: fx.Node) -> Any:
        value = source.meta.get("val")
        return expression(value) if isinstance(value, int | torch.SymInt) else view(source)

    plan.node = node
    args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
    result = ys[0] if len(ys) == 1 else ys
    return call_if_fits(step_of(node.target), plan, result, *args, **kwargs) or Traits()


def trial(scratch: Builder, node: fx.Node) -> Traits:
    """Runs a node's step on the traced layouts. Raises `Declined` if no kernel fits them."""
    scratch.calls.clear()
    scratch.require_sizes(node)
    require("out" not in node.kwargs, "it has an out= argument")
    ys = list(map(View.of, values_of(node)))
    require(all(0 not in y.shape for y in ys), "its result is empty")
    traits = emit(scratch, node, ys, lambda source: View.of(source.meta.get("val"), source))
    touched = {buffer for call in scratch.calls for buffer in call.buffers}
    return traits._replace(operands=[each for each in node.all_input_nodes if each in touched])
