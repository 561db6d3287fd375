"""A packed linear layer as one step, with its norm, its activation or gate, and its residual."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fxlathe.backends.plan import patterns
from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.steps import Step, Views, norm_argument, present, vectors_as, walkable
from fxlathe.backends.plan.views import RESHAPES, View, aten_name, is_plain, is_view
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import MOST_WEIGHTS, linear_arguments, packed_linear
from fxlathe.passes.values import argument, shape_of


@dataclasses.dataclass(frozen=True)
class Linears:
    """What one call of a linear kernel computes. With `gated`, two layers give one result."""

    layers: tuple[fx.Node, ...]
    results: tuple[fx.Node, ...]
    activation: str | None = None
    gated: bool = False
    residual: fx.Node | None = None

    @property
    def bare(self) -> bool:
        return self.layers == self.results


def _layout(layer: fx.Node) -> Layout:
    return Layout.parse(argument(layer, "layout"))


def _fits(node: Any) -> bool:
    return (
        isinstance(node, fx.Node)
        and node.target is packed_linear
        and walkable(node, *present(argument(node, "x"), argument(node, "bias")))
        and is_plain(argument(node, "data"))
        and View.of(argument(node, "data")).contiguous
    )


def _can_move(layer: Any) -> bool:
    return _fits(layer) and not any(n.meta.get("written") for n in (layer, *layer.all_input_nodes))


def _reshapes(node: Any) -> bool:
    keeps_order = aten_name(node) in RESHAPES or patterns.peel(node) is not node
    return keeps_order and not node.meta.get("written") and is_view(node)


def _behind_reshapes(node: Any) -> Any:
    while _reshapes(node):
        node = node.args[0]
    return node


def _only_feeds(layer: fx.Node, root: fx.Node, reach: int = 12) -> bool:
    """Whether every path from `layer` soon ends in `root`, so that nobody else needs it."""
    return layer is root or (
        reach > 0
        and bool(layer.users)
        and all(_only_feeds(u, root, reach - 1) for u in layer.users)
    )


def _fusable(node: Any, root: fx.Node) -> fx.Node | None:
    """The linear layer that `node` is, if `root`'s kernel can compute it on the way."""
    layer = _behind_reshapes(node)
    if not _can_move(layer) or shape_of(node.meta["val"]) != shape_of(root.meta["val"]):
        return None
    found: fx.Node = layer
    return found if _only_feeds(layer, node) and _only_feeds(node, root, 8) else None


def _sole_reader(node: Any) -> bool:
    return isinstance(node, fx.Node) and len(node.users) == 1 and not node.meta.get("written")


def _input_of(layer: fx.Node) -> tuple[Any, ...]:
    """Equal for the layers that one call can compute together."""
    return _behind_reshapes(argument(layer, "x")), tuple(_layout(layer).shape_argument.values())


def _activated(node: Any) -> Linears | None:
    found = patterns.activation_at(node) if isinstance(node, fx.Node) else None
    layer = found and _fusable(found[1], node)
    return Linears((layer,), (node,), found[0]) if found and layer else None


def _candidates(node: fx.Node) -> Iterator[Linears | None]:
    yield Linears((node,), (node,)) if _fits(node) else _activated(node)
    name = aten_name(node)
    if name not in ("add", "mul") or node.kwargs or len(present(*node.args)) != 2:
        return
    one: Any
    other: Any
    for one, other in (node.args[::-1], node.args):
        layer = _fusable(one, node) if _sole_reader(one) and one is not other else None
        if layer is None or not walkable(other):
            continue
        if shape_of(other.meta["val"]) != shape_of(node.meta["val"]):
            continue
        if name == "add":
            yield Linears((layer,), (node,), residual=other)
        elif _sole_reader(other) and (gate := _activated(other)):
            first = gate.layers[0]
            if _input_of(first) == _input_of(layer) and _layout(first) == _layout(layer):
                yield Linears((first, layer), (node,), gate.activation, gated=True)


def linears_at(node: fx.Node) -> Linears | None:
    if not (node.target is packed_linear or aten_name(node)) or not walkable(node):
        return None
    return next(filter(None, _candidates(node)), None) if View.of(node).contiguous else None


def merge(found: Sequence[Linears]) -> list[Linears]:
    """Joins the bare layers that read one input, given in graph order."""
    merged: list[Linears] = []
    open_groups: dict[Any, int] = {}
    for each in found:
        layer = each.layers[0]
        # A later layer moves up to the first, so its weights have to exist by then.
        weights = present(argument(layer, "data"), argument(layer, "bias"))
        if not (each.bare and _can_move(layer)) or any(n.op == "call_function" for n in weights):
            merged.append(each)
            continue
        index = open_groups.setdefault(_input_of(layer), len(merged))
        if index == len(merged):
            merged.append(each)
        else:
            layers = (*merged[index].layers, layer)
            merged[index] = Linears(layers, layers)
            if len(layers) == MOST_WEIGHTS:
                del open_groups[_input_of(layer)]
    return merged


def _feeds_only_linears(node: fx.Node) -> bool:
    return all(
        _feeds_only_linears(user)
        if patterns.peel(user) is not user or _reshapes(user)
        else _fits(user)
        for user in node.users
    )


def _norm_before(x: fx.Node) -> patterns.Norm | None:
    node = _behind_reshapes(patterns.peel(_behind_reshapes(x)))
    norm = patterns.norm_at(node) if not node.meta.get("written") else None
    if norm is None or shape_of(node.meta["val"])[-1] != shape_of(x.meta["val"])[-1]:
        return None
    read = present(norm.x, norm.weight, norm.bias)
    steady = walkable(*read) and not any(each.meta.get("written") for each in read)
    return norm if steady and _feeds_only_linears(node) else None


def step_for(linears: Linears) -> Step:
    layers, layout = linears.layers, _layout(linears.layers[0])
    norm = _norm_before(argument(layers[0], "x"))
    source = norm.x if norm else argument(layers[0], "x")
    datas, biases = ([argument(layer, name) for layer in layers] for name in ("data", "bias"))
    vectors = present(*biases, norm and norm.weight, norm and norm.bias)

    def emit(builder: Builder, view: Views) -> None:
        x = view(source)
        shape = (View(None, x.dtype, x.shape[:-1], ()).numel(), layout.cols)
        rows = x.reshape(shape) or builder.copied(x, x.dtype).reshape(shape)
        assert rows is not None

        results = [view(result) for result in linears.results]
        residual = None if linears.residual is None else view(linears.residual)
        types = {each.dtype for each in (*results, residual) if each is not None}
        y_type = types.pop() if len(types) == 1 else torch.float32
        ys = [y if y.dtype == y_type else builder.temporary(y.shape) for y in results]
        if residual and not (residual.dtype == y_type and residual.contiguous):
            residual = builder.copied(residual, y_type)

        vector_types = {view(vector).dtype for vector in vectors}
        vector_type = vector_types.pop() if len(vector_types) == 1 else torch.float32
        arguments = linear_arguments(
            *(rows, shape[0], rows.strides[0], ys, list(map(view, datas))),
            vectors_as(vector_type, builder, [bias and view(bias) for bias in biases]),
            list(map(_layout, layers)),
            parameter_type=vector_type,
            norm=norm and norm_argument(norm, vector_type, builder, view),
            activation=linears.activation,
            gated=linears.gated,
            residual=residual,
        )
        builder.call(layout.spec.kernel, **arguments)
        for result, y in zip(results, ys, strict=True):
            if y is not result:
                builder.pointwise("copy", result, y)

    does = {
        "norm": norm is not None,
        "siblings": len(linears.results) > 1,
        "activation": linears.activation is not None,
        "gate": linears.gated,
        "residual": linears.residual is not None,
    }
    fused = {layer.name: tuple(filter(does.get, does)) for layer in layers}
    operands = present(source, *datas, *vectors, linears.residual)
    return Step(operands, list(linears.results), emit, fused=fused)
