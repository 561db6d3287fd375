"""Makes one op of a norm, an activation or a rotary embedding, however many nodes spell it."""

from typing import Any

import torch
from torch import fx

from fxlathe.passes.driver import rule
from fxlathe.passes.effects import op_of
from fxlathe.passes.fusion.nodes import call_like, fused_op, match, peel, require, shape, source_of
from fxlathe.passes.values import Values, argument, tensor_of

aten = torch.ops.aten

# The kinds are those of csrc/rows/rowwise.h.
norm = fused_op("norm(Tensor x, str kind, Tensor? weight, Tensor? bias, float epsilon) -> Tensor")
activate = fused_op("activate(Tensor x, str kind) -> Tensor")
rotary = fused_op("rotary(Tensor x, Tensor cos, Tensor sin) -> Tensor")

ACTIVATION_OPS = (activate, aten.relu.default, aten.silu.default, aten.gelu.default)

_PADDED = ("add", ("mean=mean", [("pow", "x", 2), ("mul", "x", "x")]), "epsilon")
_RMS_NORM = ("mul", [("rsqrt", _PADDED), ("pow", _PADDED, -0.5)], "x")
_CUBIC = ("add", "x", ("mul", ("pow", "x", 3), 0.044715))
_ACTIVATIONS = {
    "gelu_tanh": ("mul", ("mul", "x", 0.5), ("add", ("tanh", ("mul", _CUBIC, 0.79788456)), 1)),
    "silu": ("mul", "x", ("sigmoid", "x")),
}
_HALVES_TURNED = ("cat=cat", ("neg", ("slice=high", "x")), ("slice=low", "x"))
_ROTARY = ("add", ("mul", _HALVES_TURNED, "sin"), ("mul", "x", "cos"))


def _is_last(dim: int, node: fx.Node) -> bool:
    return dim in (-1, len(shape(node)) - 1)


def _norm(root: fx.Node, x: Any, kind: str, weight: Any, bias: Any, epsilon: Any) -> fx.Node:
    require(isinstance(epsilon, float), "its epsilon is not a constant float")
    require(shape(x) == shape(root) != (), "its input does not have the shape of its result")
    for vector in filter(None, (weight, bias)):
        require(shape(vector) == shape(root)[-1:], "its weight is not one value for each feature")
    return call_like(root, norm, x, kind, weight, bias, epsilon)


@rule(aten.layer_norm.default, aten.rms_norm.default, name="fuse_norm")
def _whole_norm(node: fx.Node) -> fx.Node:
    require(len(argument(node, "normalized_shape")) == 1, "it is not over the last dimension alone")
    x, weight, epsilon = (argument(node, name) for name in ("input", "weight", "eps"))
    if node.target is aten.rms_norm.default:
        return _norm(node, x, "rms", weight, None, epsilon)
    return _norm(node, x, "layer", weight, argument(node, "bias"), epsilon)


@rule(aten.mul.Tensor, name="fuse_norm")
def _spelled_norm(node: fx.Node) -> fx.Node | None:
    if (found := match(node, _RMS_NORM, {})) is None:
        return None
    mean = found["mean"]
    dims = (argument(mean, "dim") or []) if mean.target is aten.mean.dim else []
    over_rows = len(dims) == 1 and _is_last(dims[0], node) and argument(mean, "keepdim")
    require(over_rows, "it is not over the last dimension alone")
    return _norm(node, found["x"], "rms", None, None, found["epsilon"])


@rule(aten.mul.Tensor, name="fuse_norm")
def _norm_weight(node: fx.Node) -> fx.Node | None:
    """An RMSNorm without a weight, times `weight` or `1 + weight`."""
    for given, factor in (map(peel, node.args), map(peel, node.args[::-1])):
        # A norm of groups that has one group is followed by a reshape.
        regrouped = (source := source_of(given, ("view", "reshape"))) and shape(source)[
            -1:
        ] == shape(node)[-1:]
        unit = peel(source) if regrouped else given
        if getattr(unit, "target", None) is norm and unit.args[1:3] == ("rms", None):
            offset = match(factor, ("add", "weight", 1), {})
            kind, weight = ("rms_one_plus_weight", offset["weight"]) if offset else ("rms", factor)
            if tensor_of(weight) is not None:
                x = unit.args[0]
                if regrouped:
                    x = node.graph.call_function(aten.reshape.default, (x, *given.args[1:]))
                    Values.of(node.graph).describe(x)
                return _norm(node, x, kind, weight, None, argument(unit, "epsilon"))
    return None


def activation_of(node: fx.Node) -> Any:
    """The kind of a node that calls one of `ACTIVATION_OPS`."""
    if node.target is aten.gelu.default and argument(node, "approximate") == "tanh":
        return "gelu_tanh"
    return op_of(node) or argument(node, "kind")


@rule(aten.mul.Tensor)
def fuse_activation(node: fx.Node) -> fx.Node | None:
    for kind, pattern in _ACTIVATIONS.items():
        if found := match(node, pattern, {}):
            return call_like(node, activate, found["x"], kind)
    return None


@rule(aten.add.Tensor)
def fuse_rotary(node: fx.Node) -> fx.Node | None:
    if (found := match(node, _ROTARY, {})) is None:
        return None
    x, cos, sin, low, high = (found[name] for name in ("x", "cos", "sin", "low", "high"))
    *outer, width = shape(node)
    require(isinstance(width, int), "the width of its heads is not fixed")
    require(shape(x) == shape(node), "its input is broadcast")
    require(shape(cos)[-1:] == shape(sin)[-1:] == (width,), "a table is not as wide as a head")
    swaps_halves = (
        all(_is_last(argument(each, "dim"), node) for each in (low, high, found["cat"]))
        and all(shape(half) == (*outer, width / 2) for half in (low, high))
        and all(argument(half, "step") == 1 for half in (low, high))
        and [argument(half, "start") or 0 for half in (low, high)] == [0, width / 2]
    )
    require(swaps_halves, "it does not swap the two halves of the last dimension")
    return call_like(node, rotary, x, cos, sin)


RULES = (_whole_norm, _spelled_norm, _norm_weight, fuse_activation, fuse_rotary)
