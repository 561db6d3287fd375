"""Rules for pointwise ops, reductions, and ops that work along some dimensions."""

import functools
import math
from typing import Any, cast

import torch
from torch import fx

from fxlathe.passes.effects import is_random
from fxlathe.passes.values import argument, shape_of
from fxlathe.sharding_prop.local import Local
from fxlathe.sharding_prop.rule import Rule
from fxlathe.sharding_prop.rules.matrix import EITHER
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
)

aten = torch.ops.aten


def _pointwise(node: fx.Node, linear: tuple[tuple[int, ...], ...] = ()) -> Rule | None:
    if is_random(node):
        return None
    operands, results = ["..."] * len(operands_of(node)), ["..."] * result_count(node)
    linear = tuple(group for group in linear if max(group) < len(operands))
    return Rule(f"{','.join(operands)}->{','.join(results)}", linear=linear)


def tagged_pointwise(node: fx.Node) -> Rule | None:
    """The rule of every op that torch itself calls pointwise."""
    tagged = torch.Tag.pointwise in cast(Any, node.target).tags
    return _pointwise(node) if tagged and operands_of(node) else None


def _local_add(local: Local) -> Any:
    plain = local.node.target is aten.add.Tensor and local.arguments.get("alpha", 1) == 1
    if local.zeros == {"self"} and plain:
        kept = "other"
    elif local.zeros == {"other"}:
        kept = "self"
    else:
        return local.same()
    old, new = argument(local.node, kept).meta["val"], local.node.meta["val"]
    alike = (shape_of(old), old.dtype) == (shape_of(new), new.dtype)
    return local.arguments[kept] if alike else local.same()


def _reduced(node: fx.Node) -> tuple[int, list[int]]:
    ndim = first(node).dim()
    return ndim, [dim % ndim for dim in listed(optional(node, "dim"), ndim)] if ndim else []


def _reduction(node: fx.Node, combine: str | None = None, **more: Any) -> Rule:
    ndim, dims = _reduced(node)
    result = term(ndim, dims, "1" if optional(node, "keepdim") else "")
    equation = f"{term(ndim)}->{','.join([result] * result_count(node))}"
    if combine is None:
        return Rule(equation)
    summed = "".join(LETTERS[dim] for dim in dims)
    return Rule(equation, summed, linear=FIRST * (combine == "sum"), reduction=combine, **more)


def _local_mean(local: Local) -> fx.Node:
    """Shards may be uneven, so each rank weighs its mean by its share of the elements."""
    shape = shape_of(first(local.node))
    cut = [dim for dim in _reduced(local.node)[1] if LETTERS[dim] in local.spans and shape[dim]]
    weight = math.prod(len(local.spans[LETTERS[dim]]) / shape[dim] for dim in cut)
    return local.call(aten.mul.Tensor, local.same(), weight) if cut else local.same()


def _along(node: fx.Node, name: str = "dim", linear: tuple[tuple[int, ...], ...] = ()) -> Rule:
    ndim = first(node).dim()
    each = term(ndim, listed(argument(node, name), ndim))
    return Rule(f"{each}->{','.join([each] * result_count(node))}", linear=linear)


def _pad(node: fx.Node) -> Rule:
    ndim = first(node).dim()
    each = term(ndim, range(ndim - len(argument(node, "pad")) // 2, ndim))
    return Rule(f"{each}->{each}")


RULES = table(
    ("add.Tensor sub.Tensor", Rule("...,...->...", linear=((0, 1),), local=_local_add)),
    ("mul.Tensor mul.Scalar", functools.partial(_pointwise, linear=EITHER)),
    ("div.Tensor div.Scalar neg.default", functools.partial(_pointwise, linear=FIRST)),
    (
        "to.dtype to.dtype_layout to.device _to_copy.default contiguous.default clone.default "
        "detach.default alias.default lift_fresh_copy.default dropout.default",
        functools.partial(_pointwise, linear=FIRST),
    ),
    ("type_as.default to.other", Rule("...,_->...", linear=FIRST)),
    (
        "where.self where.ScalarSelf where.ScalarOther where.Scalar masked_fill masked_fill_ "
        "__and__ __or__ __xor__ rsub floor_divide gelu gelu_ silu silu_ hardswish hardswish_ "
        "hardtanh_ leaky_relu leaky_relu_ relu6 relu6_ elu_ log_sigmoid softplus max.other "
        "min.other zeros_like ones_like full_like fill_ zero_ detach_",
        _pointwise,
    ),
    ("copy_.default copy.default", Rule("...,...->...")),
    ("sum.default sum.dim_IntList", functools.partial(_reduction, combine="sum")),
    ("mean.default mean.dim", functools.partial(_reduction, combine="sum", local=_local_mean)),
    ("amax.default", functools.partial(_reduction, combine="max")),
    ("amin.default", functools.partial(_reduction, combine="min")),
    (
        "var std var_mean logsumexp any.dim all.dim prod argmax argmin max.dim min.dim "
        "linalg_vector_norm",
        _reduction,
    ),
    (
        "softmax.int log_softmax.int _softmax.default _log_softmax.default _safe_softmax.default "
        "topk.default sort.default glu.default",
        _along,
    ),
    ("cumsum.default", functools.partial(_along, linear=FIRST)),
    ("flip.default roll.default", functools.partial(_along, name="dims", linear=FIRST)),
    ("tril.default triu.default", Rule("...11->...11", linear=FIRST)),
    ("pad.default constant_pad_nd.default", _pad),
)
