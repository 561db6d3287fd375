"""Recognises norms, activations and the rotary embedding, however many nodes spell them."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from torch import fx

from fxlathe.backends.plan.views import KEEPS_VALUES, aten_name, is_float, size_argument, source_of
from fxlathe.passes.values import argument, shape_of

RMS, LAYER, RMS_ONE_PLUS_WEIGHT = "rms", "layer", "rms_one_plus_weight"
RELU, SILU, GELU, GELU_TANH = "relu", "silu", "gelu", "gelu_tanh"

Bound = dict[str, Any]


def peel(node: Any) -> Any:
    """Looks through casts and copies."""
    while aten_name(node) in KEEPS_VALUES and source_of(node) and not node.meta.get("written"):
        node = node.args[0]
    return node


def match(node: Any, pattern: Any, bound: Bound) -> Bound | None:
    """A pattern is a number, a variable's name, or an op's name and its arguments' patterns.

    An op's name may end in `=variable`, to bind its node as well.
    """
    node = peel(node)
    if isinstance(pattern, str):
        return {**bound, pattern: node} if bound.get(pattern, node) is node else None
    if not isinstance(pattern, tuple):
        close = isinstance(node, int | float) and math.isclose(node, pattern, rel_tol=1e-6)
        return bound if close else None
    (name, _, variable), operands = pattern[0].partition("="), pattern[1:]
    if aten_name(node) != name or node.meta.get("written") or not is_float(node):
        return None
    if name in ("add", "mul") and (node.kwargs or len(node.args) > 2):
        return None
    given = node.args[0] if name == "cat" else node.args[: len(operands)]
    if len(given) != len(operands):
        return None
    for order in (given, given[::-1]) if name in ("add", "mul") else (given,):
        found: Bound | None = {**bound, variable: node} if variable else bound
        for actual, wanted in zip(order, operands, strict=True):
            found = None if found is None else match(actual, wanted, found)
        if found is not None:
            return found
    return None


def _shape(node: fx.Node) -> tuple[Any, ...]:
    return shape_of(node.meta["val"])


def _is_last(dim: int, node: fx.Node) -> bool:
    return dim in (-1, len(_shape(node)) - 1)


def _steady(*nodes: Any) -> bool:
    """Whether a kernel may read these later than the pattern's first node did."""
    return all(node is None or (is_float(node) and not node.meta.get("written")) for node in nodes)


@dataclasses.dataclass(frozen=True)
class Norm:
    kind: str
    x: fx.Node
    weight: fx.Node | None
    bias: fx.Node | None
    epsilon: float


_MEAN_SQUARES = [("mean=mean", square) for square in (("pow", "x", 2), ("mul", "x", "x"))]
_UNIT_RMS = [
    ("mul", "x", inverse)
    for mean in _MEAN_SQUARES
    for inverse in (("rsqrt", ("add", mean, "eps")), ("pow", ("add", mean, "eps"), -0.5))
]
_RMS = [
    *((RMS_ONE_PLUS_WEIGHT, ("mul", unit, ("add", "weight", 1))) for unit in _UNIT_RMS),
    *((RMS, ("mul", unit, "weight")) for unit in _UNIT_RMS),
    *((RMS, unit) for unit in _UNIT_RMS),
]


def _norm_candidates(node: fx.Node) -> Iterator[Norm]:
    name = aten_name(node)
    if name in ("layer_norm", "rms_norm") and len(argument(node, "normalized_shape")) == 1:
        bias = argument(node, "bias") if name == "layer_norm" else None
        x, weight, epsilon = (argument(node, each) for each in ("input", "weight", "eps"))
        yield Norm(LAYER if name == "layer_norm" else RMS, x, weight, bias, epsilon)
    for kind, pattern in _RMS if name == "mul" else ():
        found = match(node, pattern, {})
        if found is not None and found["mean"].target._overloadname == "dim":
            dims = list(argument(found["mean"], "dim") or ())
            if len(dims) == 1 and _is_last(dims[0], node) and argument(found["mean"], "keepdim"):
                yield Norm(kind, found["x"], found.get("weight"), None, found["eps"])


def norm_at(node: fx.Node) -> Norm | None:
    for norm in _norm_candidates(node):
        vectors = [each for each in (norm.weight, norm.bias) if each is not None]
        if (
            isinstance(norm.epsilon, float)
            and _steady(*vectors)
            and (is_float(norm.x) if aten_name(node) != "mul" else _steady(norm.x))
            and _shape(norm.x) == _shape(node) != ()
            and all(_shape(vector) == _shape(node)[-1:] for vector in vectors)
            and len({vector.meta["val"].dtype for vector in vectors}) <= 1
        ):
            return norm
    return None


_CUBIC = ("add", "x", ("mul", ("pow", "x", 3), 0.044715))
_SPELLED_ACTIVATIONS = [
    (GELU_TANH, ("mul", ("mul", "x", 0.5), ("add", ("tanh", ("mul", _CUBIC, 0.79788456)), 1))),
    (SILU, ("mul", "x", ("sigmoid", "x"))),
]


def activation_at(node: fx.Node) -> tuple[str, fx.Node] | None:
    """The kind of activation that a node is the result of, and its input."""
    name = aten_name(node)
    x: Any = node.args[0] if node.args else None
    if name == "gelu" and is_float(x):
        return GELU_TANH if argument(node, "approximate") == "tanh" else GELU, x
    if name in ("relu", "silu") and is_float(x):
        return RELU if name == "relu" else SILU, x
    for kind, pattern in _SPELLED_ACTIVATIONS if name == "mul" else ():
        if (found := match(node, pattern, {})) is not None and _steady(found["x"]):
            return kind, found["x"]
    return None


_HALVES_TURNED = ("cat=cat", ("neg", ("slice=high", "x")), ("slice=low", "x"))
_ROTARY = ("add", ("mul", _HALVES_TURNED, "sin"), ("mul", "x", "cos"))


def rotary_at(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node] | None:
    """x, cos and sin of `x * cos + cat(-x[half:], x[:half]) * sin`."""
    found = match(node, _ROTARY, {}) if aten_name(node) == "add" else None
    if found is None or not _steady(found["x"], found["cos"], found["sin"]):
        return None
    *outer, width = _shape(node)
    halves = found["low"], found["high"]
    fits = (
        isinstance(width, int)
        and width % 2 == 0
        and _shape(found["x"]) == _shape(node)
        and all(_shape(found[table])[-1:] == (width,) for table in ("cos", "sin"))
        and all(_is_last(argument(each, "dim"), node) for each in (*halves, found["cat"]))
        and all(_shape(half) == (*outer, width // 2) for half in halves)
        and all(size_argument(half, "step") == 1 for half in halves)
        and [size_argument(half, "start") or 0 for half in halves] == [0, width // 2]
    )
    return (found["x"], found["cos"], found["sin"]) if fits else None
