"""The steps of reductions, of what is made from them, and of small dense products."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.rows import copied, strided
from fxlathe.backends.plan.steps import LIGHT, Traits, step
from fxlathe.backends.plan.terms import (
    Term,
    along_rows,
    apply,
    cast,
    count,
    real,
    term,
    truth,
    where,
)
from fxlathe.backends.plan.views import View, same, temporary
from fxlathe.kernels import native
from fxlathe.passes.effects import op_of
from fxlathe.passes.fusion.nodes import require
from fxlathe.passes.values import argument

aten = torch.ops.aten

# Each thread holds a few copies of a row.
_LONGEST_ROW = 2**20
# Beyond these a library's product is worth the call.
_MOST_WEIGHTS, _NARROW = 2**20, 512
_COMBINED_BY = {"sum": "add", "mean": "add", "any": "maximum", "all": "minimum"}
_COMBINED_BY |= dict.fromkeys(("amax", "max", "argmax"), "maximum")
_COMBINED_BY |= dict.fromkeys(("amin", "min", "argmin"), "minimum")


def _axes(x: View, dim: int | Sequence[int] | None) -> list[int]:
    rank = len(x.shape)
    require(rank and 0 not in x.shape, "it reduces a number, or nothing")
    return sorted(d % rank for d in ([dim] if isinstance(dim, int) else dim or range(rank)))


def _rows(x: View, dim: int) -> View:
    [axis] = _axes(x, dim)
    size = x.shape[axis]
    require(not isinstance(size, int) or size <= _LONGEST_ROW, "its rows are too long")
    return x.moved(axis, -1)


def _reduced(plan: Builder, op: str, value: Term, like: View, axes: list[int]) -> View:
    """A term that is laid out `like` a view, with each of `axes` reduced to one element."""
    dtype = torch.int64 if value.integer else torch.float32
    x = temporary(like.shape, dtype).in_order_of(like)
    plan.assign(x, value)  # It is seldom stored, since it joins the reduction.
    for axis in reversed(axes):
        plan.check_at_most(1, x.shape[axis])
        y = temporary(x.narrow(axis, 0, 1).shape, dtype).in_order_of(x)
        # Vectors run along the dense axis, whether that is the reduced one or not.
        if x.strides[axis] == 1:
            plan.assign(_rows(y.expand(x.shape), axis), along_rows(op, term(_rows(x, axis))))
        else:
            plan.assign(y.expand(x.shape).moved(axis, 0), x.moved(axis, 0), fold=op)
        x = y
    return x


def _kept(y: View, x: View, axes: list[int]) -> View:
    """A result as it is with `keepdim`."""
    for axis in axes if len(y.shape) < len(x.shape) else ():
        y = y.unsqueezed(axis)
    return y


def _given(x: View, dtype: torch.dtype | None) -> Term:
    return term(x) if dtype is None else cast(x, dtype)


@step(aten.sum, aten.mean, aten.amax, aten.amin, aten.any, aten.all)
def _reduce(plan: Builder, y: View, x: View, dim: Any = None, *_: Any, **options: Any) -> Traits:
    op, axes = op_of(plan.node), _axes(x, dim)
    require(dim != [] or op not in ("any", "all"), "it reduces no axis")
    value = truth(x) if op in ("any", "all") else _given(x, options.get("dtype"))
    total = term(_reduced(plan, _COMBINED_BY[op], value, x, axes))
    size = math.prod(x.shape[axis] for axis in axes)
    plan.assign(_kept(y, x, axes), total / size if op == "mean" else total)
    return LIGHT


@step(aten.max, aten.min, aten.argmax, aten.argmin)
def _extreme(plan: Builder, y: Any, x: View, dim: Any = None, *_: Any, **__: Any) -> Traits:
    name = op_of(plan.node)
    op = _COMBINED_BY[name]
    if isinstance(dim, View):
        plan.assign(y, apply(op, x, dim))
        return LIGHT
    axes = _axes(x, dim)
    values, indices = y if isinstance(y, list) else (None, y) if "arg" in name else (y, None)
    best = _reduced(plan, op, term(x), x, axes)
    if values:
        plan.assign(_kept(values, x, axes), best)
    if indices:
        require(len(axes) == 1, "it counts through several axes")
        wins = apply("or", apply("eq", x, best), apply("ne", x, x))
        place = where(wins, count(x.shape, axes[0]), x.shape[axes[0]])
        plan.assign(_kept(indices, x, axes), _reduced(plan, "minimum", place, x, axes))
    return LIGHT


@step(aten.var, aten.std)
def _variance(plan: Builder, y: View, x: View, *_: Any, **options: Any) -> Traits:
    node = plan.node
    if node.target in (aten.var.correction, aten.std.correction):
        dim, correction = argument(node, "dim"), options.get("correction")
    else:
        by_dim = node.target in (aten.var.dim, aten.std.dim)
        dim, correction = argument(node, "dim") if by_dim else None, argument(node, "unbiased")
    axes = _axes(x, dim)
    size = real(math.prod(x.shape[axis] for axis in axes))
    centred = term(x) - _reduced(plan, "add", term(x), x, axes) / size
    free = apply("maximum", size - (1 if correction is None else correction), 0)
    variance = _reduced(plan, "add", centred * centred, x, axes) / free
    plan.assign(_kept(y, x, axes), apply("sqrt", variance) if op_of(node) == "std" else variance)
    return LIGHT


@step(aten.linalg_vector_norm)
def _vector_norm(
    plan: Builder, y: View, x: View, ord: Any = 2, dim: Any = None, *_: Any, **__: Any
) -> Traits:
    require(ord in (1, 2), "its order is neither 1 nor 2")
    axes, value = _axes(x, dim), term(x)
    total = _reduced(plan, "add", value * value if ord == 2 else apply("abs", value), x, axes)
    plan.assign(_kept(y, x, axes), apply("sqrt", total) if ord == 2 else total)
    return LIGHT


@step(aten.softmax, aten._softmax, aten.log_softmax, aten._log_softmax)
def _softmax(plan: Builder, y: View, x: View, dim: int, dtype: Any = None) -> Traits:
    """The private forms have a flag in place of the type."""
    value = real(_given(_rows(x, dim), dtype or None))
    shifted = value - along_rows("maximum", value)
    weights = apply("exp", shifted)
    total = along_rows("add", weights)
    logarithm = "log" in op_of(plan.node)
    plan.assign(_rows(y, dim), shifted - apply("log", total) if logarithm else weights / total)
    return LIGHT


@step(aten.cumsum)
def _cumsum(plan: Builder, y: View, x: View, dim: int, dtype: Any = None) -> Traits:
    plan.assign(_rows(y, dim), along_rows("cumsum", _given(_rows(x, dim), dtype)))
    return LIGHT


def _product(plan: Builder, y: View, x: View, w: View, bias: View | None = None) -> Traits:
    """y[..., m, n] = x[..., m, k] @ w[..., n, k].mT + bias"""
    require({x.dtype, w.dtype, y.dtype} <= native.DTYPES, "the kernel takes only floats")
    *_, outputs, depth = w.shape
    fixed = isinstance(outputs, int) and isinstance(depth, int)
    small = fixed and 0 < outputs * depth <= _MOST_WEIGHTS and min(outputs, depth) <= _NARROW
    require(small, "its second matrix is too large to gain by a kernel")
    require(len(y.shape) <= 4, "it has more than two axes of batches")
    plan.check_equal([x.shape[-1]], [depth])
    if x.dtype != torch.float32 or not x.dense_rows:
        x = copied(plan, x, torch.float32)
    if 1 not in w.strides[-2:]:
        w = copied(plan, w, w.dtype)
    direct = y.dtype == torch.float32 and y.dense_rows and not bias
    sums = y if direct else temporary(y.shape)
    *batches, rows, _ = (1,) * (4 - len(y.shape)) + y.shape
    views = sums.expand((*batches, rows, outputs)), x.expand((*batches, rows, depth))
    w = w.expand((*batches, outputs, depth))
    # One matrix for a whole batch of rows, as in a step's [batch, tokens, features].
    if w.strides[1] == 0 and all(
        same(v.strides[1], v.strides[2] * rows) or rows == 1 for v in views
    ):
        shape, at = (batches[0], 1, batches[1] * rows), 1 if rows == 1 else 2
        views = tuple(  # type: ignore[assignment]
            v.laid_out((*shape, v.shape[3]), (v.strides[0], 0, v.strides[at], 1)) for v in views
        )
    operands = dict(zip("yxw", map(strided, (*views, w)), strict=True))
    plan.call("matmul", **operands, sizes=views[0].shape, depth=depth)
    if not direct:
        plan.assign(y, term(sums) + bias if bias else sums)
    return LIGHT


@step(aten.linear)
def _linear(plan: Builder, y: View, x: View, weight: View, bias: View | None = None) -> Traits:
    require(len(weight.shape) == 2, "its weight is not a matrix")
    y, x = (y, x) if len(x.shape) > 1 else (y.unsqueezed(0), x.unsqueezed(0))
    return _product(plan, y, x, weight, bias)


@step(aten.matmul, aten.mm, aten.bmm)
def _matmul(plan: Builder, y: View, a: View, b: View, *options: Any) -> Traits:
    require(min(len(a.shape), len(b.shape)) > 1 and not options, "it is not of two matrices")
    if a.shape[-1] == 1:  # As for the angles of a rotary table.
        plan.assign(y, term(a) * b)
        return LIGHT
    return _product(plan, y, a, b.moved(-1, -2))


@step(aten.outer)
def _outer(plan: Builder, y: View, a: View, b: View) -> Traits:
    plan.assign(y, term(a.unsqueezed(1)) * b)
    return LIGHT
