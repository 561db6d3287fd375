"""Finds feed-forward networks by their structure.

An FFN ends in a linear layer whose input is an elementwise function, with an activation in it, of
linear layers that all read one tensor. A lone tanh or sigmoid, as in a pooler, is no activation.
A norm may stand among those steps if the last layer returns to the input's width, which tells an
FFN from a prediction head.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlathe.passes.effects import is_number, is_plain_call, name_of
from fxlathe.passes.graphs import AnyGraph, attribute
from fxlathe.passes.linears import Linear, as_linear
from fxlathe.passes.normalise import as_normalised
from fxlathe.passes.pieces import first_piece, path_to_input
from fxlathe.passes.weights import is_fixed

# Ops by `_kind`, which is the same for an aten op, a function, a method and a module.
_ACTIVATIONS = frozenset(
    {"relu", "relu6", "leakyrelu", "prelu", "elu", "selu", "celu", "gelu", "silu", "mish"}
    | {"hardswish", "softplus", "clampmin", "glu", "square"}
)
_ELEMENTWISE = frozenset(
    {"mul", "add", "sub", "div", "truediv", "neg", "pow", "exp", "erf", "tanh", "sigmoid"}
    | {"sqrt", "rsqrt"}
    | {"clamp", "hardtanh", "hardsigmoid", "where", "gt", "lt", "ge", "le", "maximum", "minimum"}
)
_KEEP_VALUES = frozenset(
    {"to", "tocopy", "typeas", "float", "half", "bfloat16", "contiguous", "clone", "alias"}
    | {"dropout", "identity", "view", "unsafeview", "reshape", "flatten", "unflatten"}
)
_STRAIGHT = frozenset({"add", "sub", "mul", "neg"})
_PICKS = frozenset({"getitem", "slice", "narrow", "select"})
_SELECT = _PICKS | {"chunk", "split", "splitwithsizes", "tensorsplit", "unbind"}
_SELECT |= {"nativedropout", "detach"}
_NORMS = frozenset({"layernorm", "nativelayernorm", "rmsnorm", "fusedrmsnorm"})
_STATISTICS = frozenset({"mean", "var", "std", "norm", "linalgvectornorm"})
_LARGEST_ACTIVATION = 64  # Nodes. Bounds the search behind a layer that ends no FFN.
_LINEAR, _BENT, _ACTIVATED = range(3)  # A gate is the side of a product that is further along.


@dataclasses.dataclass(frozen=True)
class Ffn:
    """`down(activation(gate(x)) * up(x))`, or with no gate `down(activation(up(x)))`.

    In a fused gate-up, `gate` and `up` are the same layer. For a layer that has been split, each
    is its first piece.
    """

    input: fx.Node
    gate: Linear | None
    up: Linear
    hidden: fx.Node
    """The result of the activation, the gate and any norm."""
    down: Linear

    @property
    def gated(self) -> bool:
        return self.gate is not None


def _kind(node: fx.Node) -> str:
    if node.op == "call_module":
        kind = type(attribute(node.graph.owning_module, node.target))
        name = kind.__name__ if kind.__module__.startswith("torch.nn.") else ""
    else:
        name = name_of(node) if is_plain_call(node) else ""
    return name.lower().replace("_", "")


def _origin(node: Any) -> Any:
    """The tensor whose values a linear layer's input holds."""
    while _kind(node := path_to_input(node)[-1]) in _KEEP_VALUES:
        node = node.args[0]
    return node


class _Branch(NamedTuple):
    """What an elementwise value is made from."""

    parts: dict[fx.Node, Linear]
    """The results of linear layers, or the parts of them, that it reads."""
    bend: int = _LINEAR

    @property
    def first(self) -> Linear:
        return next(iter(self.parts.values()))


class _Search:
    """Walks back from a layer's input, and notes the norm and the gate that it meets."""

    def __init__(self) -> None:
        self.normed = False
        self.gate_and_up: tuple[Linear, Linear] | None = None
        self._seen: dict[fx.Node, _Branch | None] = {}

    def branch(self, node: fx.Node) -> _Branch | None:
        """None unless `node` is an elementwise function of linear layers and fixed values."""
        if node not in self._seen and len(self._seen) < _LARGEST_ACTIVATION:
            self._seen[node] = None
            self._seen[node] = self._work_out(node)
        return self._seen.get(node)

    def _work_out(self, node: fx.Node) -> _Branch | None:
        if is_number(node):
            return _Branch({})
        if layer := as_linear(first_piece(node)):
            return _Branch({node: layer})
        kind = _kind(node)
        if any(kind in kinds for kinds in (_NORMS, _STATISTICS, _KEEP_VALUES, _SELECT)):
            self.normed |= kind in _NORMS or kind in _STATISTICS
            inner = self.branch(node.all_input_nodes[0])
            if inner and kind in _STATISTICS:
                return _Branch({})  # A row's statistic scales it as a fixed value would.
            picks = inner and len(inner.parts) == 1 and kind in _PICKS
            return _Branch({node: inner.first}, inner.bend) if inner and picks else inner
        pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if not (pointwise or kind in _ACTIVATIONS or kind in _ELEMENTWISE):
            return _Branch({}) if is_fixed(node) else None
        sources = [n for n in (*node.args, *node.kwargs.values()) if isinstance(n, fx.Node)]
        if not all(map(self.branch, sources)):
            return None
        operands = [found for source in sources if (found := self._seen[source]) and found.parts]
        return self._combined(kind, operands) if operands else _Branch({})

    def _combined(self, kind: str, operands: list[_Branch]) -> _Branch:
        bend = _ACTIVATED if kind in _ACTIVATIONS else _LINEAR if kind in _STRAIGHT else _BENT
        if kind == "glu":
            self.gate_and_up = operands[0].first, operands[0].first
        elif kind == "mul" and len(operands) == 2:
            # A gate if the two differ, or else an activation written out, as x * sigmoid(x).
            bend, (gate, up) = _ACTIVATED, sorted(operands, key=lambda each: -each.bend)
            if gate.parts.keys().isdisjoint(up.parts):
                self.gate_and_up = gate.first, up.first
        parts = {part: layer for each in operands for part, layer in each.parts.items()}
        return _Branch(parts, max(bend, *(each.bend for each in operands)))


def _root_input(layer: Linear, x: fx.Node) -> fx.Node:
    """A layer's input, or that of the layer before it: a low-rank adapter is two in a row."""
    source = _origin(layer.input)
    first = as_linear(first_piece(source)) if source is not x else None
    return source if first is None else _origin(first.input)  # type: ignore[no-any-return]


def ffn_ending_in(down: Linear) -> Ffn | None:
    """The FFN whose last layer is `down`, or a layer of which `down` is a piece."""
    hidden, search = path_to_input(down.input)[-1], _Search()
    branch = search.branch(hidden)
    if branch is None or branch.bend != _ACTIVATED:
        return None
    layers = branch.parts.values()
    x = min(_origin(layer.input) for layer in layers)
    if any(_root_input(layer, x) is not x for layer in layers):
        return None
    if search.normed and any(layer.whole_shape[1] != down.whole_shape[0] for layer in layers):
        return None
    gate, up = search.gate_and_up or (None, branch.first)
    return Ffn(x, gate, up, hidden, down)


def find_ffns(gm: AnyGraph) -> list[Ffn]:
    """Every FFN, gated or plain, in the order of execution. Nodes are as in `find_linears`."""
    found: dict[tuple[fx.Node, tuple[str, ...]], Ffn] = {}
    for node in as_normalised(gm).graph.nodes:
        if (down := as_linear(node)) and (ffn := ffn_ending_in(down)):
            found.setdefault((ffn.hidden, down.parameters), ffn)
    return list(found.values())
