"""The kernel calls that stand for a node, except for linear layers and attention."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxlathe.backends.plan import patterns
from fxlathe.backends.plan.builder import MOST_DIMENSIONS, Builder, as_rows, strided
from fxlathe.backends.plan.views import (
    KEEPS_VALUES,
    RESHAPES,
    View,
    aten_name,
    dense_strides,
    is_float,
    is_plain,
    source_of,
)
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding, rows_arguments
from fxlathe.passes.values import argument, shape_of, tensor_of

Views = Callable[[fx.Node], View]


@dataclasses.dataclass
class Step:
    """Computes `results` from `operands`: `emit` gets the builder and each one's view."""

    operands: list[fx.Node]
    results: list[fx.Node]
    emit: Callable[[Builder, Views], None]
    light: bool = False
    """One cheap op: worth a kernel only if another kernel gives its input or takes its result."""
    rounds: bool = False
    """Whether a result needs its own type even as a temporary, which is otherwise float32."""
    writes: fx.Node | None = None
    """The operand that is written in place. The result is then a view of it, made by `alias`."""
    alias: Callable[[Views], View] | None = None
    fused: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    """For `explain`: by the name of each linear node inside, what else its kernel call does."""


def present(*nodes: Any) -> list[fx.Node]:
    return [node for node in nodes if isinstance(node, fx.Node)]


def walkable(*nodes: fx.Node) -> bool:
    """Whether the row kernels can walk these float tensors."""
    views = [View.of(node) for node in nodes if is_float(node)]
    return len(views) == len(nodes) and all(
        view.dense_rows and sum(size != 1 for size in view.shape[:-1]) < MOST_DIMENSIONS
        for view in views
    )


def norm_argument(norm: patterns.Norm, dtype: torch.dtype, builder: Builder, view: Views) -> Any:
    vectors = [each and view(each) for each in (norm.weight, norm.bias)]
    weight, bias = vectors_as(dtype, builder, vectors)
    return {"kind": norm.kind, "weight": weight, "bias": bias, "epsilon": norm.epsilon}


def vectors_as(dtype: torch.dtype, builder: Builder, arguments: list[Any]) -> list[Any]:
    """A kernel reads its norm's and biases' vectors in one type."""
    return [
        builder.copied(each, dtype) if isinstance(each, View) and each.dtype != dtype else each
        for each in arguments
    ]


def _norm(node: fx.Node) -> Step | None:
    norm = patterns.norm_at(node)
    if norm is None or not walkable(node, *present(norm.x, norm.weight, norm.bias)):
        return None

    def emit(builder: Builder, view: Views) -> None:
        y, x = as_rows([view(node), view(norm.x)], keep_width=True)
        dtype = next((view(each).dtype for each in present(norm.weight, norm.bias)), y.dtype)
        given = {"norm": norm_argument(norm, dtype, builder, view), "parameter_type": dtype}
        builder.call("norm", y=strided(y), x=strided(x), sizes=y.shape, **given)

    return Step(present(norm.x, norm.weight, norm.bias), [node], emit)


def _pointwise(node: fx.Node, op: str, *inputs: fx.Node, **constants: Any) -> Step | None:
    if not walkable(node, *inputs):
        return None
    width = shape_of(node.meta["val"])[-1:]
    if any(shape_of(x.meta["val"])[-1:] != width for x in inputs):
        return None

    def emit(builder: Builder, view: Views) -> None:
        builder.pointwise(op, view(node), *map(view, inputs), **constants)

    return Step(list(inputs), [node], emit, light=set(inputs) == set(node.all_input_nodes))


def _rotary(node: fx.Node) -> Step | None:
    found = patterns.rotary_at(node)
    return found and _pointwise(node, "rotary", *found)


def _activation(node: fx.Node) -> Step | None:
    found = patterns.activation_at(node)
    return found and _pointwise(node, "activate", found[1], activation=found[0])


def _arithmetic(node: fx.Node) -> Step | None:
    op = aten_name(node)
    if op not in ("add", "sub", "mul", "div"):
        return None
    if node.kwargs or len(node.args) != 2 or not isinstance(node.args[0], fx.Node):
        return None
    x, other = node.args[0], node.args[1]
    if isinstance(other, int | float):
        return _pointwise(node, op, x, scalar=other)
    return _pointwise(node, op, x, other) if isinstance(other, fx.Node) else None


def _copy(node: fx.Node) -> Step | None:
    source = source_of(node) if aten_name(node) in KEEPS_VALUES | RESHAPES else None
    if source is None or not walkable(node, source):
        return None
    if aten_name(node) in RESHAPES and not View.of(node).contiguous:
        return None
    # If the op in truth returns a view, a write to one would show in the other.
    if node.meta.get("written") and source.meta.get("written"):
        return None

    def emit(builder: Builder, view: Views) -> None:
        y, x = view(node), view(source)
        y = y.laid_out(x.shape, dense_strides(x.shape)) if aten_name(node) in RESHAPES else y
        builder.pointwise("copy", y, x)

    rounds = node.meta["val"].dtype != source.meta["val"].dtype
    return Step([source], [node], emit, light=True, rounds=rounds)


def _cat(node: fx.Node) -> Step | None:
    if aten_name(node) != "cat":
        return None
    values = ((piece, tensor_of(piece)) for piece in argument(node, "tensors"))
    pieces = [piece for piece, value in values if value is None or 0 not in shape_of(value)]
    if not walkable(node, *pieces):
        return None

    def emit(builder: Builder, view: Views) -> None:
        dim, start = argument(node, "dim"), 0
        for piece in map(view, pieces):
            builder.pointwise("copy", view(node).narrow(dim, start, piece.shape[dim]), piece)
            start += piece.shape[dim]

    whole = len(pieces) == len(argument(node, "tensors"))
    return Step(pieces, [node], emit, light=whole, rounds=True)


def _are_indices(node: fx.Node) -> bool:
    return is_plain(node) and node.meta["val"].dtype == torch.int64 and View.of(node).contiguous


def _index_copy(node: fx.Node) -> Step | None:
    """A static cache's update."""
    if aten_name(node) != "index_copy_":
        return None
    cache, dim, index, new = (argument(node, name) for name in ("self", "dim", "index", "source"))
    if not (walkable(cache, new) and _are_indices(index)):
        return None
    if cache.meta["val"].dim() != MOST_DIMENSIONS or dim not in (2, -2):
        return None

    def emit(builder: Builder, view: Views) -> None:
        y, x, places = view(cache), view(new), view(index)
        full = (
            "index_copy_ got an index out of range. If this is a KV cache, it is full: enlarge it."
        )
        limits, fault = (y.shape[2], 0), builder.fault(full)
        builder.elementwise(
            "copy", y, [x], sizes=x.shape, places=places, limits=limits, fault=fault
        )

    return Step([cache, index, new], [node], emit, True, writes=cache, alias=lambda v: v(cache))


def _embedding(node: fx.Node) -> Step | None:
    if node.target is not packed_embedding or not is_float(node):
        return None
    ids, data = argument(node, "ids"), argument(node, "data")
    if not (_are_indices(ids) and is_plain(data) and View.of(data).contiguous):
        return None
    layout = Layout.parse(argument(node, "layout"))

    def emit(builder: Builder, view: Views) -> None:
        y, message = view(node), f"an index is out of range for an embedding of {layout.rows} rows."
        fault = builder.fault(message)
        builder.call("unpack_rows", **rows_arguments(y, view(ids), view(data), layout, fault))

    return Step([ids, data], [node], emit)


MATCHERS = (_embedding, _norm, _rotary, _activation, _arithmetic, _copy, _cat, _index_copy)
"""The larger patterns come first."""
