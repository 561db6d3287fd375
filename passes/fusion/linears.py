"""Joins packed linear layers with their norm, siblings, activation or gate, and residual."""

from collections.abc import Iterator, Sequence
from operator import getitem
from typing import Any

import torch
from torch import fx

from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import MOST_WEIGHTS, packed_linear
from fxlathe.passes.driver import Rule, rule
from fxlathe.passes.fusion import rowwise
from fxlathe.passes.fusion.nodes import (
    INPUTS,
    SAME_ORDER,
    call_like,
    fused_op,
    keeps_bits,
    require,
    shape,
    source_of,
)
from fxlathe.passes.values import argument, tensor_of

aten = torch.ops.aten

# `weight`, `bias` and `eps` are the norm's. A gate is the first layer's activation times the
# second. A result may have any shape, with its elements in the same order.
_ARGUMENTS = (
    "Tensor x, Tensor[] data, Tensor?[] biases, str[] layouts, *, "
    "str? norm=None, Tensor? weight=None, Tensor? bias=None, float eps=0.0, "
    "str? activation=None, bool gate=False, Tensor? residual=None"
)
linear = fused_op(f"linear({_ARGUMENTS}) -> Tensor")
siblings = fused_op(f"siblings({_ARGUMENTS}) -> Tensor[]")
_LINEARS = (packed_linear, linear, siblings)


def fusions(graph: fx.Graph) -> dict[str, tuple[str, ...]]:
    """By the name that each fused `packed_linear` node had, what else its call now does."""
    found: dict[str, tuple[str, ...]] = {}
    for node in (node for node in graph.nodes if "layers" in node.meta):
        does = dict(node.kwargs, siblings=node.target is siblings)
        kinds = tuple(filter(does.get, ("norm", "siblings", "activation", "gate", "residual")))
        found |= dict.fromkeys(node.meta["layers"], kinds)
    return found


def _layers(node: Any) -> list[tuple[Any, ...]]:
    """The name, data, bias and layout of each layer that one of `_LINEARS` computes."""
    if node.target is packed_linear:
        return [(node.name, *(argument(node, name) for name in ("data", "bias", "layout")))]
    return list(zip(node.meta["layers"], *node.args[1:], strict=True))


def _fused(like: Any, x: Any, nodes: Sequence[fx.Node], **extras: Any) -> fx.Node:
    """One call for the layers of `nodes`, which stands for the node or the list `like`."""
    names, *weights = zip(*(layer for node in nodes for layer in _layers(node)), strict=True)
    op = siblings if isinstance(like, list) or like.target is siblings else linear
    fused = call_like(like, op, x, *map(list, weights), **extras)
    fused.meta["layers"] = names
    return fused


def _reshapes(node: Any, *, rounding: bool = False) -> list[Any]:
    """`node`, and back from it each tensor that has the same values in the same order."""
    source = source_of(node, SAME_ORDER)
    if source is None or not (rounding or keeps_bits(node)):
        return [node]
    return [node, *_reshapes(source, rounding=rounding)]


def _input_of(layer: fx.Node) -> Any:
    return _reshapes(argument(layer, "x"))[-1]


def _readers(node: fx.Node) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each node that computes with `node`, and the reshape or cast of it that it reads."""
    for user in node.users:
        yield from _readers(user) if source_of(user, SAME_ORDER) is node else [(user, node)]


def _layer_behind(node: Any, root: fx.Node) -> Any:
    """The linear layer, if any, that gives `node` and that its reader `root` is to take in."""
    *steps, layer = _reshapes(node, rounding=True)
    if getattr(layer, "target", None) is not packed_linear:
        return None
    require(all(map(keeps_bits, steps)), "the layer's result is first rounded to a narrower type")
    private = all(len(each.users) == 1 for each in (*steps, layer)) and root.args.count(node) == 1
    require(private, "the layer's result is also read elsewhere")
    require(all(shape(x) == shape(root) for x in root.all_input_nodes), "an operand is broadcast")
    return layer


@rule(*rowwise.ACTIVATION_OPS)
def fuse_epilogue(node: fx.Node) -> fx.Node | None:
    """activation(linear(x))"""
    if (layer := _layer_behind(node.args[0], node)) is None:
        return None
    return _fused(node, layer.args[0], [layer], activation=rowwise.activation_of(node))


@rule(aten.mul.Tensor)
def fuse_gate(node: fx.Node) -> fx.Node | None:
    """activation(linear(x)) * linear(x), once `fuse_epilogue` has made one call of the first."""
    first: Any
    for first, other in (node.args, node.args[::-1]):
        activated = getattr(first, "target", None) is linear and [*first.kwargs] == ["activation"]
        if activated and (layer := _layer_behind(other, node)):
            require(len(first.users) == 1, "the activation is also read elsewhere")
            require(_input_of(first) is _input_of(layer), "the two layers read different inputs")
            alike = argument(first, "layouts") == [argument(layer, "layout")]
            require(alike, "the two layers have different formats")
            return _fused(node, first.args[0], [first, layer], **first.kwargs, gate=True)
    return None


def _residual_rule(side: int) -> Rule:
    @rule(aten.add.Tensor)
    def fuse_residual(node: fx.Node) -> fx.Node | None:
        """residual + linear(x), with the layer as this operand."""
        residual = node.args[1 - side]
        is_sum = not node.kwargs and tensor_of(residual) is not None
        if is_sum and (layer := _layer_behind(node.args[side], node)):
            return _fused(node, layer.args[0], [layer], residual=residual)
        return None

    return fuse_residual


def _can_move(layer: fx.Node) -> bool:
    """Whether a layer may run earlier, with the first of its siblings."""
    written = any(each.meta.get("written") for each in (layer, *layer.all_input_nodes))
    return not written and all(each.op in INPUTS for each in layer.all_input_nodes[1:])


@rule(packed_linear)
def fuse_siblings(node: fx.Node) -> fx.Node | None:
    """The first layer that reads an input computes the others too, which then take their result."""
    x = _input_of(node)
    readers = (user for user, _ in _readers(x) if user.target in (packed_linear, siblings))
    layers = sorted({user for user in readers if _input_of(user) is x})
    if len(layers) < 2:
        return None
    fused = next((each for each in layers if node.name in each.meta.get("layers", ())), None)
    if fused is None:
        require(_can_move(node), "its weight is computed, or its input or result is written to")
        later = [n for n in layers[layers.index(node) :] if n.target is packed_linear]
        kinds = {n: Layout.parse(argument(n, "layout")).shape_argument for n in later}
        group = [n for n in later if kinds[n] == kinds[node] and _can_move(n)][:MOST_WEIGHTS]
        require(len(group) > 1, f"no group of up to {MOST_WEIGHTS} layers of its format has room")
        fused = _fused(group, node.args[0], group)
    return node.graph.call_function(getitem, (fused, fused.meta["layers"].index(node.name)))


@rule(*_LINEARS)
def fuse_prologue(node: fx.Node) -> fx.Node | None:
    """linear(norm(x)). Each of a norm's layers computes it anew, so that it is never stored."""
    norm = _reshapes(node.args[0], rounding=True)[-1]
    if norm.target is not rowwise.norm or "norm" in node.kwargs:
        return None
    require(shape(norm)[-1] == shape(node.args[0])[-1], "the norm is over rows of another width")
    for user, read in _readers(norm):
        is_input = user.target in _LINEARS and read not in (*user.args[1:], *user.kwargs.values())
        require(is_input, "the norm's result is also read by something other than linear layers")
    x, kind, weight, bias, eps = norm.args
    return _fused(node, x, [node], norm=kind, weight=weight, bias=bias, eps=eps, **node.kwargs)


EPILOGUE_RULES = (fuse_epilogue, fuse_gate, _residual_rule(1), _residual_rule(0))
