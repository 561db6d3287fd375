"""What the fusions share: declaring a fused op, and matching nodes through casts and copies."""

import math
from collections.abc import Container
from typing import Any

import torch
from torch import fx

from fxlathe.kernels import native
from fxlathe.passes.driver import Declined
from fxlathe.passes.effects import op_of
from fxlathe.passes.values import argument, shape_of, tensor_of

INPUTS = ("placeholder", "get_attr")
COPIES = {"alias", "detach", "contiguous", "clone", "to", "_to_copy", "type_as", "dropout"}
RESHAPES = {"view", "_unsafe_view", "view_as", "reshape", "reshape_as"}
RESHAPES |= {"flatten", "unflatten", "squeeze", "unsqueeze"}
SAME_ORDER = COPIES | RESHAPES
KERNEL_CHECK = "kernel_check"

_library = torch.library.Library("fxlathe_fused", "FRAGMENT")


def fused_op(schema: str) -> Any:
    return getattr(torch.ops.fxlathe_fused, _library.define(schema)).default


def require(holds: object, reason: str) -> None:
    if not holds:
        raise Declined(reason)


def require_kernel(node: Any) -> None:
    node.graph.owning_module.meta[KERNEL_CHECK](node)


def call_like(like: fx.Node | list[fx.Node], op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A call of a fused op, with the type and layout that its result, or each, was traced with."""
    node: fx.Node = args[0].graph.call_function(op, args, kwargs)
    node.meta["val"] = fx.map_arg(like, lambda each: each.meta.get("val"))
    require_kernel(node)
    return node


def shape(node: object) -> tuple[Any, ...]:
    """Empty for all but a tensor with a known value."""
    return () if (value := tensor_of(node)) is None else shape_of(value)


def is_float(node: object) -> bool:
    """Whether a node is a tensor that loses nothing in float32, in which kernels compute."""
    return (value := tensor_of(node)) is not None and value.dtype in native.DTYPES


def source_of(node: Any, ops: Container[str]) -> Any:
    """The input of one of `ops`, if the result has its values, at most cast between floats."""
    op = op_of(node)
    if op == "movedim" and node.args[1] == node.args[2]:
        op = "alias"
    if op not in ops or (op == "dropout" and argument(node, "train") and argument(node, "p")):
        return None
    before, after = tensor_of(source := node.args[0]), tensor_of(node)
    keeps_type = before is not None and after is not None and before.dtype == after.dtype
    return source if keeps_type or (op in COPIES and is_float(node) and is_float(source)) else None


def keeps_bits(node: fx.Node) -> bool:
    """For a node that has a `source_of`: whether it rounds nothing."""
    return node.meta["val"].dtype in (node.all_input_nodes[0].meta["val"].dtype, torch.float32)


def peel(node: Any) -> Any:
    """Looks through casts and copies."""
    while (source := source_of(node, COPIES)) and not node.meta.get("written"):
        node = source
    return node


def match(node: Any, pattern: Any, bound: dict[str, Any]) -> dict[str, Any] | None:
    """A pattern is a number, a variable's name, or an op's name and its arguments' patterns.

    An op's name may end in `=variable`, to bind its node as well. A list gives alternatives.
    """
    node = peel(node)
    if isinstance(pattern, list):
        return next(filter(None, (match(node, each, bound) for each in pattern)), None)
    if isinstance(pattern, str):
        return {**bound, pattern: node} if bound.get(pattern, node) is node else None
    if not isinstance(pattern, tuple):
        close = isinstance(node, int | float) and math.isclose(node, pattern, rel_tol=1e-6)
        return bound if close else None
    (op, _, variable), operands = pattern[0].partition("="), pattern[1:]
    if op_of(node) != op or not is_float(node):
        return None
    commutes = op in ("add", "mul")
    given = node.args[0] if op == "cat" else node.args[: len(operands)]
    if len(given) != len(operands) or (commutes and (node.kwargs or len(node.args) > 2)):
        return None
    for order in (given, given[::-1]) if commutes else (given,):
        found: dict[str, Any] | None = {**bound, variable: node} if variable else bound
        for actual, wanted in zip(order, operands, strict=True):
            found = None if found is None else match(actual, wanted, found)
        if found is not None:
            return found
    return None
