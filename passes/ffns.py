"""Finds feed-forward networks by their structure.

An FFN ends in a linear layer whose input is an elementwise function, with an activation in it, of
linear layers that all read one tensor. A lone tanh or sigmoid, as in a pooler, is no activation.
A norm may stand among those steps if the last layer returns to the input's width, which tells an
FFN from a prediction head.
"""

import dataclasses
from typing import Any

import torch
from torch import fx

from fxlathe.passes.effects import is_number, is_plain_call, name_of
from fxlathe.passes.graphs import AnyGraph, attribute
from fxlathe.passes.linears import Linear, as_linear
from fxlathe.passes.normalise import as_normalised
from fxlathe.passes.pieces import JOIN, first_piece, path_to_input, whole_width
from fxlathe.passes.values import shape_of, tensor_of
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
_SELECT = frozenset(
    {"getitem", "chunk", "split", "splitwithsizes", "tensorsplit", "unbind", "slice", "narrow"}
    | {"select", "nativedropout", "detach"}
)
_NORMS = frozenset({"layernorm", "nativelayernorm", "rmsnorm", "fusedrmsnorm"})
_STATISTICS = frozenset({"mean", "var", "std", "norm", "linalgvectornorm"})
_LARGEST_ACTIVATION = 64  # Nodes. Bounds the search behind a layer that ends no FFN.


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


def _is_selection(node: fx.Node) -> bool:
    return _kind(node) in ("slice", "narrow", "select", "getitem")


@dataclasses.dataclass(frozen=True)
class _Branch:
    """What an elementwise value is made from."""

    layers: tuple[Linear, ...] = ()
    parts: frozenset[fx.Node] = frozenset()
    """The results of those layers, or the parts of them, that it reads."""
    activated: bool = False
    bent: bool = False
    """Whether it is any function but a linear one."""
    gate: Linear | None = None
    up: Linear | None = None


def _combined(kind: str, operands: list[_Branch]) -> _Branch:
    branch = _Branch(
        layers=tuple(dict.fromkeys(layer for each in operands for layer in each.layers)),
        parts=frozenset().union(*(each.parts for each in operands)),
        activated=kind in _ACTIVATIONS or any(each.activated for each in operands),
        bent=kind not in ("add", "sub", "mul", "neg") or any(each.bent for each in operands),
        gate=next((each.gate for each in operands if each.gate), None),
        up=next((each.up for each in operands if each.up), None),
    )
    if kind == "glu":
        return dataclasses.replace(branch, gate=branch.layers[0], up=branch.layers[0])
    if kind != "mul" or len(operands) != 2:
        return branch
    # A product of two: a gate if they differ, else an activation written out, as x * sigmoid(x).
    gate, up = sorted(operands, key=lambda each: (each.activated, each.bent), reverse=True)
    if gate.parts.isdisjoint(up.parts):
        branch = dataclasses.replace(branch, gate=gate.layers[0], up=up.layers[0])
    return dataclasses.replace(branch, activated=True, bent=True)


class _Search:
    """Walks back from the input of `down`."""

    def __init__(self, down: Linear) -> None:
        self._down, self._normed = down, False
        self._seen: dict[fx.Node, _Branch | None] = {}

    def branch(self, node: fx.Node) -> _Branch | None:
        """None unless `node` is an elementwise function of linear layers and fixed values."""
        if node not in self._seen and len(self._seen) < _LARGEST_ACTIVATION:
            self._seen[node] = None
            self._seen[node] = self._work_out(node)
        return self._seen.get(node)

    def _work_out(self, node: fx.Node) -> _Branch | None:
        if is_number(node):
            return _Branch()
        if (layer := as_linear(first_piece(node))) is not None:
            # This also ends the search soon where a norm leads down the residual stream.
            misfit = self._normed and whole_width(layer.input, layer.in_features) != _whole_outputs(
                self._down
            )
            return None if misfit else _Branch((layer,), frozenset({node}))
        kind = _kind(node)
        if kind in _NORMS or kind in _STATISTICS:
            self._normed = True
            inner = self.branch(node.all_input_nodes[0])
            # A row's statistic scales it as a fixed value would.
            return _Branch() if inner and kind in _STATISTICS else inner
        if kind in _KEEP_VALUES or kind in _SELECT:
            inner = self.branch(node.all_input_nodes[0])
            if inner and len(inner.parts) == 1 and _is_selection(node):
                return dataclasses.replace(inner, parts=frozenset({node}))
            return inner
        pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if not (pointwise or kind in _ACTIVATIONS or kind in _ELEMENTWISE):
            return _Branch() if is_fixed(node) else None
        # The latest operand first, so that a norm is met before the layers behind it.
        sources = [n for n in (*node.args, *node.kwargs.values()) if isinstance(n, fx.Node)]
        if any(self.branch(source) is None for source in sorted(sources, reverse=True)):
            return None
        operands = [found for source in sources if (found := self._seen[source]) and found.layers]
        return _combined(kind, operands) if operands else _Branch()


def _whole_outputs(piece: Linear) -> Any:
    """The output features of the layer that `piece` is a piece of."""
    node = piece.node
    while joins := [user for user in node.users if user.meta.get(JOIN)]:
        node = joins[0]
    value = tensor_of(node)
    return piece.out_features if value is None else shape_of(value)[-1]


def _root_input(layer: Linear, x: fx.Node) -> fx.Node:
    """A layer's input, or that of the layer before it: a low-rank adapter is two in a row."""
    source = _origin(layer.input)
    first = as_linear(first_piece(source)) if source is not x else None
    return source if first is None else _origin(first.input)  # type: ignore[no-any-return]


def ffn_ending_in(down: Linear) -> Ffn | None:
    """The FFN whose last layer is `down`, or a layer of which `down` is a piece."""
    hidden = path_to_input(down.input)[-1]
    branch = _Search(down).branch(hidden)
    if branch is None or not branch.activated:
        return None
    x = min(_origin(layer.input) for layer in branch.layers)
    if any(_root_input(layer, x) is not x for layer in branch.layers):
        return None
    return Ffn(x, branch.gate, branch.up or branch.layers[0], hidden, down)


def find_ffns(gm: AnyGraph) -> list[Ffn]:
    """Every FFN, gated or plain, in the order of execution. Nodes are as in `find_linears`."""
    found: dict[tuple[fx.Node, tuple[str, ...]], Ffn] = {}
    for node in as_normalised(gm).graph.nodes:
        if (down := as_linear(node)) and (ffn := ffn_ending_in(down)):
            found.setdefault((ffn.hidden, down.parameters), ffn)
    return list(found.values())
