"""How an op declares the kernel calls that run it.

A step is a function `(plan, result, *args, **kwargs)`, which gets the node's own arguments with a
`View` for each tensor and an expression for each size. It states its needs with `require`, and
adds kernel calls with `plan.call`. It runs first on trial, which shows whether the node has a
kernel and what that reads, and then on the buffers that the planner has chosen.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.views import View
from fxlathe.passes.fusion.nodes import require
from fxlathe.passes.values import expression

_STEPS: dict[Any, Callable[..., Any]] = {}


class Traits(NamedTuple):
    """What a step may return, for the planner to know."""

    light: bool = False
    """One cheap op: worth a kernel only if another kernel gives its input or takes its result."""
    rounds: bool = False
    """Whether a float result needs its own type even as a temporary, which is otherwise float32."""
    result: View | None = None
    """For an op that writes to its first argument, the view of that which stands for its result."""
    operands: Sequence[fx.Node] = ()
    """The inputs that its kernels touch, as the trial found."""


def step(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declares the step of `ops`, in all their overloads."""

    def declare(function: Callable[..., Any]) -> Callable[..., Any]:
        _STEPS.update({getattr(op, "overloadpacket", op): function for op in ops})
        return function

    return declare


def step_of(node: fx.Node) -> Any:
    return _STEPS.get(getattr(node.target, "overloadpacket", None))


def values_of(node: fx.Node) -> list[Any]:
    return value if isinstance(value := node.meta.get("val"), list) else [value]


def emit(plan: Builder, node: fx.Node, ys: list[View], view: Callable[[fx.Node], View]) -> Traits:
    def operand(source: fx.Node) -> Any:
        value = source.meta.get("val")
        return expression(value) if isinstance(value, int | torch.SymInt) else view(source)

    plan.node = node
    args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
    return step_of(node)(plan, ys[0] if len(ys) == 1 else ys, *args, **kwargs) or Traits()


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
