"""Follows an element back through views, as a function of named variables.

An `Index` gives each axis of a tensor as digits of variables, the most significant first. So it
still says which head an element belongs to after a reshape has merged the heads with the batch.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlathe.passes.effects import op_of
from fxlathe.passes.fusion.nodes import SAME_ORDER, shape, source_of
from fxlathe.passes.values import argument

TOKEN = "token"
"""The variable of the batch. It is never split, so one number may stand for all of its symbols."""

_SYMBOL = 1_000_003
_TRANSPOSES = frozenset({"transpose", "permute", "t", "mT", "movedim", "swapaxes"})
_EXPANSIONS = frozenset({"expand", "expand_as", "broadcast_to"})
_PARTS = frozenset({"select", "slice", "narrow"})


class Digit(NamedTuple):
    """`variable // step % size`."""

    variable: str
    step: int
    size: int


Axis = tuple[Digit, ...]
Index = tuple[Axis, ...]
Element = tuple[fx.Node, Index]


@functools.lru_cache(maxsize=1024)
def _number(size: Any) -> int:
    return (
        size if isinstance(size, int) else int(size.subs(dict.fromkeys(size.free_symbols, _SYMBOL)))
    )


def sizes_of(node: Any) -> tuple[int, ...]:
    """The shape, with a large prime for each symbol."""
    return tuple(map(_number, shape(node)))


def spelled(sizes: Iterable[int]) -> list[int]:
    """Such sizes as an argument of a reshape, which takes one that is symbolic."""
    return [-1 if size >= _SYMBOL and size % _SYMBOL == 0 else size for size in sizes]


def whole(variable: str, size: int) -> Axis:
    return (Digit(variable, 1, size),) if size != 1 else ()


def digits_of(index: Iterable[Axis]) -> list[Digit]:
    """In the order of the elements, as few as can be."""
    digits: list[Digit] = []
    for digit in (digit for axis in index for digit in axis):
        if digits and digits[-1][:2] == (digit.variable, digit.step * digit.size):
            digit = digit._replace(size=digits.pop().size * digit.size)
        digits.append(digit)
    return digits


def regrouped(index: Iterable[Axis], sizes: Sequence[int]) -> Index | None:
    """The same element after a reshape. None if an axis would end between digits."""
    digits, axes = digits_of(index), []
    if math.prod(digit.size for digit in digits) != math.prod(sizes) or 0 in sizes:
        return None
    for size in sizes:
        axis, left = [], size
        while left > 1:
            variable, step, count = digits.pop(0)
            if left % count:
                if count % left or variable == TOKEN:
                    return None
                digits.insert(0, Digit(variable, step, count // left))
                step, count = step * count // left, left
            axis.append(Digit(variable, step, count))
            left //= count
        axes.append(tuple(axis))
    return tuple(axes)


def broadcast(index: Index, sizes: Sequence[int]) -> Index:
    """The element of an operand that a result's element reads."""
    axes = index[len(index) - len(sizes) :]
    return tuple(() if size == 1 else axis for axis, size in zip(axes, sizes, strict=True))


def moved(node: fx.Node, index: Index) -> Element | None:
    """Where an element comes from, if the node only moves, repeats or casts its input."""
    op = op_of(node)
    source: Any = node.args[0] if op and node.args else None
    found: Index | None = None
    is_all = op in _PARTS and math.prod(shape(node)) == math.prod(shape(source))
    if is_all or source_of(node, SAME_ORDER):
        found = regrouped(index, sizes_of(source))
    elif op in _TRANSPOSES:
        numbered = torch.empty(tuple(range(2, len(index) + 2)), device="meta")
        order = node.target(numbered, *node.args[1:], **node.kwargs).shape  # type: ignore[operator]
        found = tuple(axis for _, axis in sorted(zip(order, index, strict=True)))
    elif op in _EXPANSIONS:
        found = broadcast(index, sizes_of(source))
    elif node.target is torch.ops.aten.repeat_interleave.self_int:
        dim, repeats = argument(node, "dim"), argument(node, "repeats")
        if dim is not None and isinstance(repeats, int):
            dim %= len(index)
            halves = regrouped([index[dim]], (sizes_of(source)[dim], repeats))
            found = halves and (*index[:dim], halves[0], *index[dim + 1 :])
    return None if found is None else (source, found)


def keeps_order(node: fx.Node) -> bool:
    """Whether a node has the elements of its input, in the same order."""
    index = tuple(whole(str(axis), size) for axis, size in enumerate(sizes_of(node)))
    if source_of(node, SAME_ORDER):
        return True
    found = moved(node, index)
    return found is not None and digits_of(found[1]) == digits_of(index)


def contracted(node: fx.Node, index: Index, variable: str) -> tuple[list[Element], int] | None:
    """For a sum of products over one axis: the factors, and the size of the `variable` it binds."""
    op, inputs = op_of(node), node.all_input_nodes
    if node.target is torch.ops.aten.sum.dim_IntList and len(argument(node, "dim") or ()) == 1:
        if not (sizes := sizes_of(inputs[0])):
            return None
        dim = argument(node, "dim")[0] % len(sizes)
        after = index[dim + argument(node, "keepdim") :]
        return [(inputs[0], (*index[:dim], whole(variable, sizes[dim]), *after))], sizes[dim]
    if op in ("matmul", "bmm", "mm") and all(len(shape(x)) > 1 for x in inputs):
        a, b = inputs[0], inputs[-1]
        inner = whole(variable, size := sizes_of(a)[-1])
        tails = (a, (index[-2], inner)), (b, (inner, index[-1]))
        return [(x, broadcast(index[:-2] + tail, sizes_of(x))) for x, tail in tails], size
    if op == "einsum" and "->" in (equation := argument(node, "equation")) and "." not in equation:
        *given, result = equation.replace(" ", "").replace("->", ",").split(",")
        pairs = list(zip(argument(node, "tensors"), given, strict=True))
        axes, size = dict(zip(result, index, strict=True)), 1
        summed = {*"".join(given)} - {*result}
        if len(summed) > 1 or any(len({*letters}) < len(letters) for letters in given):
            return None
        for letter in summed:
            size = max(sizes_of(x)[own.index(letter)] for x, own in pairs if letter in own)
            axes[letter] = whole(variable, size)
        return [
            (x, broadcast(tuple(map(axes.__getitem__, own)), sizes_of(x))) for x, own in pairs
        ], size
    return None
