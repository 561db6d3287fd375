"""The steps that move elements: copies, joins and repeats, and reads and writes by indices."""

from collections.abc import Sequence
from typing import Any

import torch

from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.steps import LIGHT, LIGHT_AND_ROUNDED, Traits, step
from fxlathe.backends.plan.terms import Term, apply, count, term, where
from fxlathe.backends.plan.views import Size, View, is_copy, temporary
from fxlathe.passes.effects import op_of
from fxlathe.passes.fusion.nodes import COPIES, RESHAPES, SAME_ORDER, require, source_of

aten = torch.ops.aten

_OUT_OF_RANGE = "{} got an index out of range."
_ADVICE = {"index_copy_": " If this is a KV cache, it is full: enlarge it."}


@step(*(getattr(aten, name) for name in SAME_ORDER), aten.lift_fresh_copy)
def _copy(plan: Builder, y: View, x: View, *_: Any, **__: Any) -> Traits:
    """For those that are not views."""
    node, op = plan.node, op_of(plan.node)
    copies = is_copy(node) or op == "lift_fresh_copy"
    require(copies or source_of(node, SAME_ORDER), "it changes the values")
    # If the op in truth returns a view, a write to one would show in the other.
    written = node.meta.get("written") and node.all_input_nodes[0].meta.get("written")
    require(copies or not written, "it may be a view of a tensor that is written to")
    require(copies or y.contiguous, "its result may have gaps")
    plan.assign(y.dense(x.shape) if op in RESHAPES else y, x)
    casts = op in COPIES and node.meta["val"].dtype != node.all_input_nodes[0].meta["val"].dtype
    return Traits(light=True, rounds=casts or y.dtype != x.dtype)


@step(aten.detach_)
def _detach(plan: Builder, _: View, x: View) -> Traits:
    """As `torch.tensor` is traced."""
    require(op_of(plan.node.args[0]) == "lift_fresh_copy", "its tensor may have a gradient")
    return Traits(light=True, result=x)


@step(aten.cat, aten.concat, aten.concatenate, aten.stack)
def _cat(plan: Builder, y: View, tensors: list[View], dim: int = 0) -> Traits:
    pieces, start = [x for x in tensors if 0 not in x.shape], 0
    for x in pieces:
        x = x.unsqueezed(dim % len(y.shape)) if op_of(plan.node) == "stack" else x
        plan.assign(y.narrow(dim, start, x.shape[dim]), x)
        start += x.shape[dim]
    return Traits(light=len(pieces) == len(tensors), rounds=True)


@step(aten.repeat)
def _repeat(plan: Builder, y: View, x: View, repeats: list[Size]) -> Traits:
    x = x.expand((1,) * (len(repeats) - len(x.shape)) + x.shape)
    for axis in reversed(range(len(repeats))):
        y, x = y.unflattened(axis, repeats[axis], x.shape[axis]), x.unsqueezed(axis)
    plan.assign(y, x)
    return LIGHT_AND_ROUNDED


@step(aten.repeat_interleave)
def _repeat_each(
    plan: Builder, y: View, x: View, repeats: Size = None, dim: int | None = None, **_: Any
) -> Traits:
    require(repeats is not None and not isinstance(repeats, View), "its counts are a tensor")
    axis = len(x.shape) - 1 if dim is None else dim % len(x.shape)
    y = y.dense((*x.shape, repeats)) if dim is None else y.unflattened(axis, x.shape[axis], repeats)
    plan.assign(y, x.unsqueezed(axis + 1))
    return LIGHT_AND_ROUNDED


@step(aten.pad, aten.constant_pad_nd)
def _pad(
    plan: Builder, y: View, x: View, pad: list[Size], mode: Any = "constant", value: Any = None
) -> Traits:
    mode, value = (mode, value) if isinstance(mode, str) else ("constant", mode)
    require(mode == "constant", "it pads with more than a constant")
    plan.assign(y, value or 0)
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        # A negative amount cuts. Of a size, only the plan can tell.
        cuts = [max(-n, 0) if isinstance(n, int) else 0 for n in (before, after)]
        require(all(isinstance(n, int) or n.is_nonnegative for n in (before, after)), "it may cut")
        x = x.narrow(-axis, cuts[0], x.shape[-axis] - sum(cuts))
        y = y.narrow(-axis, before + cuts[0], x.shape[-axis])
    plan.assign(y, x)
    return LIGHT_AND_ROUNDED


@step(aten.flip)
def _flip(plan: Builder, y: View, x: View, dims: list[int]) -> Traits:
    for dim in dims if x.shape else ():
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    plan.assign(y, x)
    return LIGHT_AND_ROUNDED


@step(aten.roll)
def _roll(plan: Builder, y: View, x: View, shifts: list[Size], dims: Sequence[int] = ()) -> Traits:
    require(len(dims) == 1 and x.shape, "it is not along one axis")
    dim, size = dims[0], x.shape[dims[0]]
    shift = shifts[0] % size
    plan.assign(y.narrow(dim, 0, shift), x.narrow(dim, size - shift, shift))
    plan.assign(y.narrow(dim, shift, size - shift), x.narrow(dim, 0, size - shift))
    return LIGHT_AND_ROUNDED


def _offset(plan: Builder, index: View, size: Size, stride: Size) -> Term:
    """Of the elements that an index picks along an axis. One out of range makes the call raise."""
    require(index.dtype in (torch.int64, torch.int32), "it picks by a mask")
    op, value = op_of(plan.node), term(index)
    if op in ("index", "index_put", "index_put_"):
        value = where(value < 0, value + size, value)
    fault = plan.fault(_OUT_OF_RANGE.format(op) + _ADVICE.get(op, ""))
    return Term("place", True, (value, term(size), term(stride)), fault["code"])


def _indexed(plan: Builder, x: View, indices: Sequence[View | None]) -> tuple[View, Term]:
    """`x[indices]`, as a view that stands still along the indices' axes, and offsets from that."""
    given = {axis: index for axis, index in enumerate(indices) if index}
    rank = max(len(index.shape) for index in given.values())
    shapes = [(1,) * (rank - len(index.shape)) + index.shape for index in given.values()]
    block = [next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes, strict=True)]
    offsets = temporary(block, torch.int64)
    first, *others = (_offset(plan, i, x.shape[axis], x.strides[axis]) for axis, i in given.items())
    plan.assign(offsets, sum(others, first))
    # As in NumPy, the indices' axes come first unless they stood together.
    at = min(given) if max(given) - min(given) < len(given) else 0
    axes = [
        each for axis, each in enumerate(zip(x.shape, x.strides, strict=True)) if axis not in given
    ]
    for _ in axes[at:]:
        offsets = offsets.unsqueezed(len(offsets.shape))
    axes[at:at] = [(size, 0) for size in block]
    return x.laid_out([size for size, _ in axes], [stride for _, stride in axes]), term(offsets)


def _along(plan: Builder, x: View, dim: int, index: View) -> tuple[View, Term]:
    """The same for `x.gather(dim, index)`."""
    require(x.shape and len(x.shape) == len(index.shape), "it is of a number")
    strides = list(x.strides)
    strides[dim] = 0
    for axis in {*range(len(strides))} - {dim % len(strides)}:
        plan.check_at_most(index.shape[axis], x.shape[axis])
    return x.laid_out(index.shape, strides), _offset(plan, index, x.shape[dim], x.strides[dim])


def _on_axis(plan: Builder, x: View, dim: int, index: View) -> tuple[View, Term]:
    """The same for `x.index_select(dim, index)`."""
    require(x.shape, "it is of a number")
    index = index if index.shape else index.unsqueezed(0)
    return _indexed(plan, x, [*[None] * (dim % len(x.shape)), index])


def _read(plan: Builder, y: View, x: View, offsets: Term) -> Traits:
    plan.assign(y, Term("gather", term(x).integer, (offsets,), x))
    return LIGHT_AND_ROUNDED


@step(aten.index)
def _index(plan: Builder, y: View, x: View, indices: list[View | None]) -> Traits:
    return _read(plan, y, *_indexed(plan, x, indices))


@step(aten.embedding)
def _embedding(plan: Builder, y: View, table: View, ids: View, *_: Any) -> Traits:
    return _read(plan, y, *_indexed(plan, table, [ids]))


@step(aten.index_select)
def _index_select(plan: Builder, y: View, x: View, dim: int, index: View) -> Traits:
    return _read(plan, y, *_on_axis(plan, x, dim, index))


@step(aten.gather)
def _gather(plan: Builder, y: View, x: View, dim: int, index: View, **_: Any) -> Traits:
    return _read(plan, y, *_along(plan, x, dim, index))


@step(aten.one_hot)
def _one_hot(plan: Builder, y: View, index: View, classes: Size = -1) -> Traits:
    require(classes != -1, "its number of classes depends on the data")
    checked = _offset(plan, index.unsqueezed(len(index.shape)), classes, 1)
    plan.assign(y, apply("eq", checked, count(y.shape, -1)))
    return LIGHT


_WRITES = ("index_put", "index_copy", "index_add", "scatter", "scatter_add")


@step(*(getattr(aten, name + suffix) for name in _WRITES for suffix in ("", "_")))
def _write(plan: Builder, y: View, x: View, *args: Any, **options: Any) -> Traits:
    op = op_of(plan.node)
    require(not options, "the kernel takes no options")
    if op.endswith("_"):
        y = x
    else:
        plan.assign(y, x)
    if op.startswith("index_put"):
        indices, new, *flags = args
        (target, offsets), adds = _indexed(plan, y, indices), any(flags)
    else:
        dim, index, new = args
        picks = _along if op.startswith("scatter") else _on_axis
        (target, offsets), adds = picks(plan, y, dim, index), "add" in op
        if picks is _along and isinstance(new, View):  # It may be larger than the index.
            for size, limit in zip(index.shape, new.shape, strict=True):
                plan.check_at_most(size, limit)
            new = new.laid_out(index.shape, new.strides)
    require(not adds or y.dtype != torch.bool, "it adds truths")
    plan.assign(target, new, places=offsets, accumulates=adds)
    return Traits(light=True, rounds=True, result=y if op.endswith("_") else None)
