"""Helpers for the rules whose equation depends on a node's arguments."""

import functools
import string
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, fx

from fxlathe.kernels.torch_private import OpOverload
from fxlathe.passes.values import argument
from fxlathe.sharding_prop.rule import RuleSource

LETTERS = string.ascii_letters
FIRST = ((0,),)
"""`linear` for an op that is linear in its first operand."""


def table(*entries: tuple[str, RuleSource]) -> dict[Any, RuleSource]:
    """Rules by aten op. A name without an overload stands for all that take a tensor first."""
    rules: dict[Any, RuleSource] = {}
    for names, rule in entries:
        for name, _, overload in (each.partition(".") for each in names.split()):
            packet = getattr(torch.ops.aten, name)
            for op in (getattr(packet, each) for each in overload.split() or packet.overloads()):
                if overload or _is_plain(op):
                    rules[op] = rule
    return rules


def _is_plain(op: OpOverload) -> bool:
    formals = op._schema.arguments
    return bool(tensor_arguments(op)) and not any(formal.is_out for formal in formals)


@functools.cache
def tensor_arguments(op: OpOverload) -> list[str]:
    return [formal.name for formal in op._schema.arguments if "Tensor" in str(formal.type)]


def operands_of(node: fx.Node) -> list[Any]:
    """What a call has in each place where its schema takes a tensor: a node, a number or None."""
    given = [argument(node, name) for name in tensor_arguments(cast(OpOverload, node.target))]
    return [
        item for each in given for item in (each if isinstance(each, (list, tuple)) else [each])
    ]


def value(node: Any) -> Tensor:
    return cast(Tensor, node.meta["val"])


def first(node: fx.Node) -> Tensor:
    return value(operands_of(node)[0])


def result_count(node: fx.Node) -> int:
    results = node.meta["val"]
    return len(results) if isinstance(results, (tuple, list)) else 1


def term(ndim: int, dims: Iterable[int] = (), instead: str = "1") -> str:
    """One letter per dimension, and `instead` for those in `dims`."""
    chosen = {dim % ndim for dim in dims} if ndim else ()
    return "".join(instead if dim in chosen else LETTERS[dim] for dim in range(ndim))


def listed(dims: Any, ndim: int) -> list[int]:
    """A `dim` argument as a list. None and an empty list mean all dimensions."""
    return [dims] if isinstance(dims, int) else list(dims or range(ndim))


def optional(node: fx.Node, name: str, default: Any = None) -> Any:
    """An argument that only some overloads have."""
    try:
        return argument(node, name)
    except KeyError:
        return default
