"""Joins assignments: one that fills a temporary becomes a part of the term that reads it.

It works on strides, so it sees through any view, and joins what any steps have emitted.
"""

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from torch import fx

from fxlathe.backends.plan.assignments import Assignment
from fxlathe.backends.plan.terms import Term, cast, real
from fxlathe.backends.plan.views import Axis, Size, Temporary, View, same
from fxlathe.passes.driver import Declined
from fxlathe.passes.fusion.nodes import require


def may_change(buffer: Any) -> bool:
    """An input that the graph writes to may be a view of any other such."""
    return isinstance(buffer, fx.Node) and bool(buffer.meta.get("written"))


def inlined(given: Sequence[Any]) -> list[Any]:
    """Fewer calls that do the same. Readers go first, so two that have joined count as one."""
    calls = dict(enumerate(given))
    users = collections.defaultdict[Any, set[int]](set)
    for at, call in calls.items():
        for buffer in call.buffers:
            users[buffer].add(at)
    for at in reversed(range(len(given))):
        source = calls[at]
        if not (isinstance(source, Assignment) and isinstance(source.y.buffer, Temporary)):
            continue
        readers = users[source.y.buffer] - {at}
        if readers and not (source.is_plain and min(readers) > at):
            continue
        if (len(readers) > 1 and not _is_free(source)) or any(
            _disturbs(calls[i], source)
            for i in range(at + 1, max(readers, default=0) + 1)
            if i in calls
        ):
            continue
        with contextlib.suppress(Declined):
            calls |= {reader: _joined(source, calls[reader]) for reader in readers}
            del calls[at]
            for buffer in source.buffers:
                users[buffer] = users[buffer] - {at} | readers
    return list(calls.values())


def _disturbs(call: Any, source: Assignment) -> bool:
    return any(
        written is buffer or (may_change(written) and may_change(buffer))
        for written in call.written
        for buffer in source.buffers
    )


def _is_free(source: Assignment) -> bool:
    """Whether computing it again costs no more than reading it."""
    return not source.value.operands and all(view.dense_rows for view in source.reads)


def _joined(source: Assignment, reader: Any) -> Assignment:
    require(isinstance(reader, Assignment), "another kernel reads it")
    source = source.with_axes(source.fewest_axes)
    for boundary in source.y.strides[:-1]:
        reader = _split(reader, source.y.buffer, boundary)
    seen = functools.cache(functools.partial(_seen_through, source))

    def substitute(x: Term) -> Term:
        if x.detail.buffer is not source.y.buffer:
            return x
        require(x.op == "load", "it is read by indices")
        return seen(x.detail) if x.integer else real(seen(x.detail))

    joined: Assignment = reader.rewritten(substitute)
    joined.arguments()
    return joined


@functools.lru_cache(maxsize=4096)
def _quotient(size: Size, divisor: Size) -> Size | None:
    """If it is whole, for all values of the symbols."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if size % divisor == 0 else None
    whole = (size / divisor).cancel()
    return int(whole) if whole.is_Integer else whole if whole.is_integer else None


def _split(reader: Assignment, buffer: Temporary, boundary: Size) -> Assignment:
    """Makes two axes of one that runs across a stride of the source, as after `flatten`."""
    at = next(i for i, view in enumerate(reader.views) if view.buffer is buffer)
    axes: list[Axis] = []
    for axis, (size, strides) in enumerate(reader.axes):
        inner = _quotient(boundary, strides[at]) if strides[at] != 0 else None
        outer = _quotient(size, inner) if inner not in (None, 1) else None
        if outer in (None, 1):
            axes.append((size, strides))
            continue
        along = (reader.fold and axis == 0) or (reader.whole_rows and axis + 1 == len(reader.axes))
        require(not along and _not_negative(inner), "its axis is reduced or reversed")
        axes += [(outer, [step * inner for step in strides]), (inner, strides)]
    return reader.with_axes(axes)


def _seen_through(source: Assignment, read: View) -> Term:
    """The source's term, for the elements of its result that a view has."""
    sizes, strides = source.y.shape, source.y.strides

    def position(offset: Size) -> list[Size]:
        """The source's index that lies at an offset."""
        index = []
        for stride in strides:
            numbers = isinstance(offset, int) and isinstance(stride, int) and stride
            whole = offset // stride if numbers else stride and _quotient(offset, stride)
            index.append(whole or 0)
            offset -= index[-1] * stride
        require(offset == 0, "it is read between its elements")
        return index

    def offset_in(view: View, index: list[Size]) -> Size:
        return sum(i * stride for i, stride in zip(index, view.strides, strict=True))

    repeats = any(step == 0 for _, (step,) in read.axes())
    require(not repeats or _is_free(source), "it would be computed many times")
    start, steps = position(read.offset - source.y.offset), list(map(position, read.strides))
    # No index but the outermost may run over, into the next.
    for axis in range(1, len(sizes)):
        moves = [step[axis] for step in steps]
        last = start[axis] + sum((n - 1) * move for n, move in zip(read.shape, moves, strict=True))
        forward = all(map(_not_negative, (start[axis], *moves)))
        require(forward and _not_negative(sizes[axis] - 1 - last), "it is read across its axes")
    moved = source.with_views(
        lambda v: v.laid_out(read.shape, [offset_in(v, s) for s in steps], offset_in(v, start))
    )
    return cast(moved.value, source.y.dtype)


def _not_negative(size: Size) -> bool:
    return size >= 0 if isinstance(size, int) else same(size, 0) or bool(size.is_nonnegative)
