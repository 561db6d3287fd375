"""Where a tensor's elements lie in a buffer. Sizes are ints or sympy expressions."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxlathe.kernels import native
from fxlathe.kernels.torch_private import OpOverload
from fxlathe.passes.effects import name_of
from fxlathe.passes.values import argument, expression, shape_of, strides_of, tensor_of

Size = Any


def same(one: Size, other: Size) -> bool:
    """Whether two sizes are equal for all values of their symbols, as far as algebra shows."""
    if one == other:
        return True
    difference = one - other
    return not isinstance(difference, int) and difference.expand() == 0


def dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(0 if size == 1 else math.prod(shape[d + 1 :]) for d, size in enumerate(shape))


@dataclasses.dataclass(frozen=True)
class View:
    """Has the few methods of a tensor that kernels' argument lists are made from."""

    buffer: Any
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    """0 for an axis of one element."""
    offset: Size = 0

    @classmethod
    def of(cls, node: fx.Node, buffer: Any = None) -> "View":
        value = node.meta["val"]
        return cls(buffer, value.dtype, shape_of(value), strides_of(value))

    def stride(self) -> tuple[Size, ...]:
        return self.strides

    def numel(self) -> Size:
        return math.prod(self.shape)

    @property
    def dense_rows(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1

    @property
    def contiguous(self) -> bool:
        return all(map(same, self.strides, dense_strides(self.shape)))

    def laid_out(self, shape: Sequence[Size], strides: Sequence[Size], skip: Size = 0) -> "View":
        kept = tuple(0 if size == 1 else step for size, step in zip(shape, strides, strict=True))
        return View(self.buffer, self.dtype, tuple(shape), kept, self.offset + skip)

    def permute(self, order: Sequence[int]) -> "View":
        return self.laid_out([self.shape[d] for d in order], [self.strides[d] for d in order])

    def narrow(self, dim: int, start: Size, length: Size) -> "View":
        shape = list(self.shape)
        shape[dim] = length
        return self.laid_out(shape, self.strides, start * self.strides[dim])

    def expand(self, shape: Sequence[Size]) -> "View":
        return self.laid_out(shape, (0,) * (len(shape) - len(self.shape)) + self.strides)

    def reshape(self, shape: Sequence[Size]) -> "View | None":
        """None if that needs a copy."""
        old = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1]
        strides: list[Size] = []
        # From the last axis on: a run of `run` elements, `step` apart, of which `used` are taken.
        run = used = step = 1
        for size in reversed(shape):
            if size != 1 and same(run, used):
                if not old:
                    return None
                (run, step), used = old.pop(), 1
                while old and same(old[-1][1], run * step):
                    run *= old.pop()[0]
            strides.append(step * used)
            used *= size
        return self.laid_out(shape, strides[::-1]) if not old and same(run, used) else None


def size_argument(node: fx.Node, name: str) -> Size:
    given = argument(node, name)
    return expression(given.meta["val"]) if isinstance(given, fx.Node) else given


def _position(index: Size, size: Size) -> Size | None:
    if isinstance(index, int):
        return index + size if index < 0 else index
    return index if index.is_nonnegative else None


def _transpose(node: fx.Node, source: View, shape: tuple[Size, ...]) -> View:
    order = list(range(len(shape)))
    if name_of(node) == "permute":
        order = argument(node, "dims")
    elif len(order) > 1:
        one, other = node.args[1:] if name_of(node) == "transpose" else (-2, -1)
        order[one], order[other] = order[other], order[one]  # type: ignore[index]
    return source.permute(order)


def _slice(node: fx.Node, source: View, shape: tuple[Size, ...]) -> View | None:
    dim, start = argument(node, "dim"), size_argument(node, "start") or 0
    if size_argument(node, "step") != 1:
        return None
    end, size = size_argument(node, "end"), source.shape[dim]
    if end is None or (isinstance(end, int) and end >= 2**62) or same(shape[dim], size):
        start = size - shape[dim]  # Right even where the start was clamped.
    elif not isinstance(start, int) or start < 0:
        return None
    return source.narrow(dim, start, shape[dim])


def _select(node: fx.Node, source: View, shape: tuple[Size, ...]) -> View | None:
    dim = argument(node, "dim")
    index = _position(size_argument(node, "index"), source.shape[dim])
    return None if index is None else source.narrow(dim, index, 1).reshape(shape)


def _piece(node: fx.Node, source: View, shape: tuple[Size, ...]) -> View | None:
    split: Any = node.args[0]
    dim, pieces = argument(split, "dim"), split.meta["val"][: node.args[1]]
    if name_of(split) == "unbind":
        return source.narrow(dim, len(pieces), 1).reshape(shape)
    return source.narrow(dim, sum(shape_of(piece)[dim] for piece in pieces), shape[dim])


def _reshape(node: fx.Node, source: View, shape: tuple[Size, ...]) -> View | None:
    return source.reshape(shape)


def _expand(node: fx.Node, source: View, shape: tuple[Size, ...]) -> View:
    return source.expand(shape)


RESHAPES = frozenset(
    {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
    | {"view_as", "reshape_as"}
)
KEEPS_VALUES = frozenset(
    {"alias", "detach", "contiguous", "clone", "to", "_to_copy", "type_as", "dropout"}
)
_SPLITS = frozenset({"split", "split_with_sizes", "chunk", "unbind"})
_RULES: dict[str, Callable[[fx.Node, View, tuple[Size, ...]], View | None]] = {
    **dict.fromkeys(RESHAPES | KEEPS_VALUES, _reshape),
    **dict.fromkeys(("transpose", "permute", "t", "mT"), _transpose),
    **dict.fromkeys(("expand", "expand_as"), _expand),
    "slice": _slice,
    "select": _select,
    "getitem": _piece,
}


def aten_name(node: object) -> str | None:
    """The op of a node that calls aten."""
    if isinstance(node, fx.Node) and isinstance(node.target, OpOverload):
        return name_of(node) if node.target.namespace == "aten" else None
    return None


def is_plain(node: object) -> bool:
    """Whether a node is a tensor that a kernel could address."""
    value = tensor_of(node)
    return (
        value is not None
        and type(value).__name__ == "FakeTensor"
        and (value.device.type, value.layout) == ("cpu", torch.strided)
        and 0 not in shape_of(value)
    )


def is_float(node: Any) -> bool:
    return is_plain(node) and node.meta["val"].dtype in native.DTYPES


def source_of(node: fx.Node) -> fx.Node | None:
    """The tensor whose values a node merely selects, rearranges or casts."""
    name = aten_name(node)
    source: Any = node.args[0] if node.args else None
    if node.target is operator.getitem and aten_name(source) in _SPLITS:
        name, source = "getitem", source.args[0]
    if name not in _RULES or not is_plain(node) or not is_plain(source):
        return None
    if name == "dropout" and argument(node, "train") and argument(node, "p"):
        return None
    if node.meta["val"].dtype != source.meta["val"].dtype and not (
        name in KEEPS_VALUES and is_float(node) and is_float(source)
    ):
        return None
    found: fx.Node = source
    return found


def derive(node: fx.Node, source: View) -> View | None:
    """The view of a node that has a `source_of`, or None if its elements need a copy."""
    return _RULES[name_of(node)](node, source, shape_of(node.meta["val"]))


def is_copy(node: fx.Node) -> bool:
    """Whether a node that has a `source_of` gets memory of its own, whatever the strides."""
    name, source = name_of(node), tensor_of(source_of(node))
    if name == "to" and (argument(node, "copy") or argument(node, "memory_format")):
        return True
    recast = source is not None and source.dtype != node.meta["val"].dtype
    return recast or name in ("clone", "_to_copy")


def is_view(node: fx.Node) -> bool:
    """Whether kernels can read a node in its source's memory, with no work done for it."""
    source = source_of(node)
    derived = None if source is None else derive(node, View.of(source))
    if source is None or derived is None:
        return False
    wanted = View.of(node)
    if not all(map(same, derived.strides, wanted.strides)):
        return False
    if not is_copy(node):
        return True
    # A copy can be skipped if it loses no bits, and nobody could tell the two apart by a write.
    exact = wanted.dtype in (derived.dtype, torch.float32)
    return exact and not (node.meta.get("written") or source.meta.get("written"))
