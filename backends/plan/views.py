"""Where a tensor's elements lie in a buffer. Sizes are ints or sympy expressions."""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from fxlathe.kernels.torch_private import FakeTensor
from fxlathe.passes.effects import name_of, op_of
from fxlathe.passes.fusion.nodes import COPIES, SAME_ORDER, keeps_bits, require, source_of
from fxlathe.passes.values import argument, expression, shape_of, strides_of, tensor_of

Size = Any
Axis = tuple[Size, Sequence[Size]]
"""A size, and the stride of each of some tensors."""

MOST_DIMENSIONS = 4

_TRANSPOSES = frozenset({"transpose", "permute", "t", "mT", "numpy_T", "swapaxes", "movedim"})
_EXPANSIONS = frozenset({"expand", "expand_as"})
_SPLITS = frozenset({"split", "split_with_sizes", "chunk", "unbind"})
_VIEWS = SAME_ORDER | _TRANSPOSES | _EXPANSIONS | {"slice", "select", "narrow"}


@functools.lru_cache(maxsize=4096)
def same(one: Size, other: Size) -> bool:
    """Whether two sizes are equal for all values of their symbols, as far as algebra shows."""
    difference = one - other
    return bool((difference if isinstance(difference, int) else difference.expand()) == 0)


@functools.lru_cache(maxsize=4096)
def _plain(stride: Size) -> Size:
    """Without the `Min` and `Max` by which torch allows for empty tensors."""
    if isinstance(stride, int):
        return stride
    plain = stride.replace(
        lambda x: type(x).__name__ in ("Min", "Max"),
        lambda x: getattr(sympy, type(x).__name__)(*x.args),
    )
    return int(plain) if plain.is_Integer else plain


def coalesced(axes: Iterable[Axis]) -> list[Axis]:
    """The fewest axes that visit the same elements in the same order."""
    kept: list[Axis] = []
    for size, strides in axes:
        if size != 1:
            joins = kept and all(map(same, kept[-1][1], (step * size for step in strides)))
            kept.append((kept.pop()[0] * size if joins else size, strides))
    return kept


@dataclasses.dataclass(eq=False)
class Temporary:
    nbytes: Size


@dataclasses.dataclass(frozen=True)
class View:
    """Has the few methods of a tensor that kernels' arguments are made from."""

    buffer: Any
    """A `Temporary`, or the node of one of the plan's inputs or outputs."""
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    """0 for an axis of one element."""
    offset: Size = 0
    scales: "View | None" = None
    """Of an int8 cache."""

    @classmethod
    def of(cls, value: Any, buffer: Any = None) -> "View":
        if not hasattr(value, "plan_layout"):  # Sizes are slow to read, and are read many times.
            plain = type(value) is FakeTensor and value.layout == torch.strided and value.is_cpu
            require(plain, "kernels take only sizes, constants and plain tensors on the CPU")
            value.plan_layout = value.dtype, shape_of(value), tuple(map(_plain, strides_of(value)))
        return cls(buffer, *value.plan_layout)

    def stride(self) -> tuple[Size, ...]:
        return self.strides

    def numel(self) -> Size:
        return math.prod(self.shape)

    def axes(self, count: int | None = None) -> list[Axis]:
        """The first `count` axes, coalesced."""
        return coalesced(zip(self.shape[:count], zip(self.strides), strict=False))

    @property
    def dense_rows(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1

    @property
    def contiguous(self) -> bool:
        return [step for _, (step,) in self.axes()] in ([], [1])

    def laid_out(self, shape: Sequence[Size], strides: Sequence[Size], skip: Size = 0) -> "View":
        kept = tuple(0 if size == 1 else step for size, step in zip(shape, strides, strict=True))
        return View(self.buffer, self.dtype, tuple(shape), kept, self.offset + skip)

    def dense(self, shape: Sequence[Size]) -> "View":
        return self.laid_out(shape, [math.prod(shape[d + 1 :]) for d in range(len(shape))])

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = length, strides[dim] * step
        return self.laid_out(shape, strides, start * self.strides[dim])

    def expand(self, shape: Sequence[Size]) -> "View":
        return self.laid_out(shape, ((0,) * len(shape) + self.strides)[len(self.shape) :])

    def moved(self, dim: int, to: int) -> "View":
        order = list(range(len(self.shape)))
        order.insert(to % len(order), order.pop(dim))
        return self.laid_out([self.shape[d] for d in order], [self.strides[d] for d in order])

    def unsqueezed(self, axis: int) -> "View":
        shape, strides = ((*x[:axis], 1, *x[axis:]) for x in (self.shape, self.strides))
        return self.laid_out(shape, strides)

    def unflattened(self, axis: int, outer: Size, inner: Size) -> "View":
        stride = self.strides[axis]
        return self.laid_out(
            (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :]),
            (*self.strides[:axis], stride * inner, *self.strides[axis:]),
        )

    def in_order_of(self, other: "View") -> "View":
        """Without gaps, and with its axes in the order that they have in the other's memory."""
        strides, stride = list(self.strides), 1
        for axis in sorted(
            range(len(strides)), key=lambda d: typical(other.strides[d]) or math.inf
        ):
            strides[axis], stride = stride, stride * self.shape[axis]
        return self.laid_out(self.shape, strides)


def temporary(shape: Sequence[Size], dtype: torch.dtype = torch.float32) -> View:
    return View(Temporary(math.prod(shape) * dtype.itemsize), dtype, (), ()).dense(shape)


@functools.lru_cache(maxsize=4096)
def typical(size: Size) -> int:
    return size if isinstance(size, int) else int(size.subs(dict.fromkeys(size.free_symbols, 99)))


def require_dimensions(view: View) -> None:
    fits = sum(size != 1 for size in view.shape[:-1]) < MOST_DIMENSIONS
    require(fits, f"kernels take at most {MOST_DIMENSIONS} dimensions")


def as_rows(views: Sequence[View]) -> list[View]:
    """Views of one shape in four dimensions, with the same rows and as few others as can be."""
    require_dimensions(views[0])
    axes = zip(views[0].shape, zip(*(view.strides for view in views), strict=True), strict=True)
    unused = 1, (0,) * len(views)
    *leading, last = list(axes) or [unused]
    # In the order of the first input's memory, or where that is broadcast of the result's.
    outer = coalesced(sorted(leading, key=lambda axis: -typical(axis[1][:2][-1] or axis[1][0])))
    rows = [*outer, last]
    sizes, strides = zip(*[unused] * (MOST_DIMENSIONS - len(rows)), *rows, strict=True)
    return [
        View(view.buffer, view.dtype, sizes, steps, view.offset)
        for view, steps in zip(views, zip(*strides, strict=True), strict=True)
    ]


def _size(node: fx.Node, name: str) -> Size:
    given = argument(node, name)
    return expression(given.meta["val"]) if isinstance(given, fx.Node) else given


def _start(given: Size, size: Size, span: Size) -> Size:
    """Where a slice starts whose last element lies `span` after its first."""
    if isinstance(given, int) and (given >= 0 or isinstance(size, int)):
        return given if given >= 0 else max(given + size, 0)
    # Only a call can tell the sign. The limits keep it inside, whatever tracing assumed.
    larger, smaller = (functools.partial(op, evaluate=False) for op in (sympy.Max, sympy.Min))
    from_end = larger(smaller(-given, 1), 0)
    return larger(smaller(given + from_end * size, size - 1 - span), 0)


def _picked(node: fx.Node, source: View, shape: tuple[Size, ...]) -> View | None:
    """The elements of its source that a node has. None if its place there is not known."""
    name = name_of(node)
    if name == "slice":
        dim, start, end = argument(node, "dim"), _size(node, "start") or 0, _size(node, "end")
        size, step = source.shape[dim], _size(node, "step")
        to_the_end = end is None or (isinstance(end, int) and end >= 2**62)
        if step == 1 and (to_the_end or same(shape[dim], size)):
            return source.narrow(dim, size - shape[dim], shape[dim])  # Even if it was clamped.
        return source.narrow(dim, _start(start, size, (shape[dim] - 1) * step), shape[dim], step)
    if name == "narrow" and tensor_of(argument(node, "start")) is None:
        dim = argument(node, "dim")
        start = _start(_size(node, "start"), source.shape[dim], shape[dim] - 1)
        return source.narrow(dim, start, shape[dim])
    if name == "select":
        dim, index = argument(node, "dim"), _size(node, "index")
        if isinstance(index, int):
            return source.narrow(dim, index + source.shape[dim] if index < 0 else index, 1)
        return source.narrow(dim, index, 1) if index.is_nonnegative else None
    if name == "getitem":
        split: Any = node.args[0]
        dim, before = argument(split, "dim"), split.meta["val"][: node.args[1]]
        if name_of(split) == "unbind":
            return source.narrow(dim, len(before), 1)
        return source.narrow(dim, sum(shape_of(piece)[dim] for piece in before), shape[dim])
    return None if name == "narrow" else source.expand(shape) if name in _EXPANSIONS else source


def is_copy(node: Any) -> bool:
    """Whether a view, or a node that `source_of` looks through, gets its own memory from torch."""
    op = op_of(node)
    asked = op == "to" and (argument(node, "copy") or argument(node, "memory_format"))
    casts = op in COPIES and node.args[0].meta["val"].dtype != node.meta["val"].dtype
    return bool(asked) or casts or op in ("clone", "_to_copy")


def as_view(node: fx.Node) -> tuple[fx.Node, Size] | None:
    """The source in whose memory kernels can read a node with its traced strides, and its offset.

    The strides are compared with the source's, since a rewrite may have left them out of date.
    """
    is_piece = node.target is operator.getitem and op_of(node.args[0]) in _SPLITS
    source: Any = node.args[0].args[0] if is_piece else source_of(node, _VIEWS)  # type: ignore[union-attr]
    if source is None:
        return None
    wanted = View.of(node.meta.get("val"))
    picked = _picked(node, View.of(source.meta.get("val")), wanted.shape)
    if picked is None or 0 in wanted.shape:
        return None
    if name_of(node) in _TRANSPOSES:
        axes = (collections.Counter(zip(v.shape, v.strides, strict=True)) for v in (picked, wanted))
        return (source, 0) if operator.eq(*axes) else None
    ours, theirs = (
        [n for size, (step,) in v.axes() for n in (size, step)] for v in (picked, wanted)
    )
    if len(ours) != len(theirs) or not all(map(same, ours, theirs)):
        return None
    # A copy can be skipped if it loses no bits, and nobody could tell the two apart by a write.
    written = node.meta.get("written") or source.meta.get("written")
    if is_copy(node) and (written or not keeps_bits(node)):
        return None
    return source, picked.offset
