"""Rules for views, and for the ops that rearrange, join and divide tensors."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxlathe.passes.values import argument, shape_of
from fxlathe.sharding_prop.local import Local
from fxlathe.sharding_prop.rule import Rule
from fxlathe.sharding_prop.rules.terms import (
    FIRST,
    LETTERS,
    first,
    listed,
    operands_of,
    optional,
    result_count,
    table,
    term,
    value,
)

aten = torch.ops.aten


def _others_unread(node: fx.Node) -> str:
    return ",_" * (len(operands_of(node)) - 1)


def _local_reshape(local: Local) -> fx.Node:
    return local.call(aten.reshape.default, local.arguments["self"], local.shape())


def _reshape(node: fx.Node) -> Rule:
    """Two dimensions share their major factor if as many elements come before each."""
    shapes = shape_of(first(node)), shape_of(value(node))
    starts = [
        {
            before: dim
            for dim, before in enumerate(itertools.accumulate(shape, operator.mul, initial=1))
            if dim < len(shape) and shape[dim] != 1
        }
        for shape in shapes
    ]
    old, new = (["1"] * len(shape) for shape in shapes)
    if math.prod(shapes[0]) != 0:
        for before in starts[0].keys() & starts[1].keys():
            old[starts[0][before]] = new[starts[1][before]] = LETTERS[starts[0][before]]
    equation = f"{''.join(old)}{_others_unread(node)}->{''.join(new)}"
    return Rule(equation, linear=FIRST, local=_local_reshape)


def _local_expand(local: Local) -> fx.Node:
    return local.call(aten.expand.default, local.arguments["self"], local.shape())


def _expand(node: fx.Node) -> Rule:
    return Rule(f"...{_others_unread(node)}->...", linear=FIRST, local=_local_expand)


def _repeat(node: fx.Node) -> Rule:
    counts = argument(node, "repeats")
    each = term(len(counts), [dim for dim, count in enumerate(counts) if count != 1])
    return Rule(f"{each}->{each}", linear=FIRST)


def _repeat_interleave(node: fx.Node) -> Rule | None:
    dim, ndim = argument(node, "dim"), first(node).dim()
    if dim is None or argument(node, "output_size") is not None:
        return None
    # One element is not cut along with its copies, as if it were broadcast to them.
    each = term(ndim, [dim] * (shape_of(first(node))[dim] == 1))
    return Rule(f"{each}->{each}", linear=FIRST)


def _permuted(order: Sequence[int]) -> Rule:
    letters = term(len(order))
    return Rule(f"{letters}->{''.join(letters[dim] for dim in order)}", linear=FIRST)


def _transpose(node: fx.Node) -> Rule:
    order = list(range(first(node).dim()))
    if order:
        one, other = optional(node, "dim0", -2), optional(node, "dim1", -1)
        order[one], order[other] = order[other], order[one]
    return _permuted(order)


def _movedim(node: fx.Node) -> Rule:
    ndim = first(node).dim()
    sources, targets = (listed(argument(node, name), 0) for name in ("source", "destination"))
    moved = {to % ndim: dim % ndim for dim, to in zip(sources, targets, strict=True) if ndim}
    rest = (dim for dim in range(ndim) if dim not in moved.values())
    return _permuted([moved[to] if to in moved else next(rest) for to in range(ndim)])


def _slice(node: fx.Node) -> Rule:
    dim, start, end, step = (argument(node, name) for name in ("dim", "start", "end", "step"))
    size = shape_of(first(node))[dim]
    to_the_end = end is None or (type(end) is int and end >= (size if type(size) is int else 2**62))
    each = term(first(node).dim(), [] if to_the_end and not start and step == 1 else [dim])
    return Rule(f"{each}->{each}", linear=FIRST)


def _along(node: fx.Node, before: str, after: str) -> Rule:
    """An op on `dim` alone, which its operands and its results each have ("1") or lack ("")."""
    operands, dim = operands_of(node), argument(node, "dim")
    ndim = max(value(each).dim() for each in operands) + (not before)
    left = ",".join([term(ndim, [dim], before)] * len(operands))
    right = ",".join([term(ndim, [dim], after)] * result_count(node))
    return Rule(f"{left}->{right}", linear=(tuple(range(len(operands))),))


def _cat(node: fx.Node) -> Rule:
    # An empty vector may be joined to anything, as a cache is at first.
    terms = _along(node, "1", "1").equation.split("->")[1]
    operands = operands_of(node)
    left = ["1" if shape_of(value(each)) == (0,) else terms for each in operands]
    return Rule(f"{','.join(left)}->{terms}", linear=(tuple(range(len(operands))),))


def _new(node: fx.Node) -> Any:
    return Rule(f"_->{'1' * value(node).dim()}")


RULES = table(
    (
        "view.default reshape.default _unsafe_view.default flatten.using_ints unflatten.int "
        "squeeze.default squeeze.dim squeeze.dims unsqueeze.default view_as reshape_as",
        _reshape,
    ),
    ("expand.default expand_as.default broadcast_to.default", _expand),
    ("repeat.default", _repeat),
    ("repeat_interleave.self_int", _repeat_interleave),
    ("permute.default", lambda node: _permuted(argument(node, "dims"))),
    ("numpy_T.default", lambda node: _permuted(range(first(node).dim())[::-1])),
    ("transpose.int swapdims.default mT.default", _transpose),
    ("movedim.int movedim.intlist", _movedim),
    ("slice.Tensor", _slice),
    (
        "narrow.default split.Tensor split.sizes split_with_sizes.default chunk.default "
        "slice_scatter.default",
        lambda node: _along(node, "1", "1"),
    ),
    ("select.int unbind.int", lambda node: _along(node, "1", "")),
    ("stack.default", lambda node: _along(node, "", "1")),
    ("cat.default concat.default", _cat),
    ("new_zeros.default new_ones.default new_full.default new_empty.default", _new),
)
