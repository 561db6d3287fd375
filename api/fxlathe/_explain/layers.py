"""Reads the layers out of a graph that the passes have rewritten."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxlathe.compression.modules import packed_weights
from fxlathe.formats.experts import packed_experts
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding
from fxlathe.kernels.attention import attention
from fxlathe.kernels.hadamard import hadamard
from fxlathe.passes.effects import aliased_by, name_of
from fxlathe.passes.experts import find_stack_products
from fxlathe.passes.ffns import find_ffns
from fxlathe.passes.graphs import attribute, history, module_of
from fxlathe.passes.linears import Linear, as_linear
from fxlathe.passes.pieces import CUT, path_to_input
from fxlathe.passes.values import argument
from fxlathe.passes.weights import parameters_of

_LOOKUPS = {torch.ops.aten.embedding.default: "weight", packed_embedding: "data"}


@dataclasses.dataclass
class Layer:
    """A weight, an attention, or anything else that a pass declined."""

    name: str
    kind: str = "unmatched"
    shape: tuple[int, ...] | None = None
    format: str | None = None
    bits: float | None = None
    rotation: str | None = None
    pieces: int = 1
    sharding: str | None = None
    kernel: str = "torch"
    reason: str | None = None
    """Why a pass declined, or why the weight is not packed although others may be."""
    dense_bytes: int = 0
    stored_bytes: int = 0
    fused: tuple[str, ...] = ()
    """What else the layer's kernel call does in a native plan."""

    @property
    def on_kernels(self) -> bool:
        return self.kernel != "torch"

    def store_as(self, pieces: Sequence[Layout]) -> None:
        self.format, self.stored_bytes = pieces[0].format, sum(each.nbytes for each in pieces)
        self.bits = 8 * self.stored_bytes / sum(each.rows * each.cols for each in pieces)
        self.rotation = f"hadamard {pieces[0].block}" if pieces[0].block > 1 else None


@dataclasses.dataclass
class ModelWeight:
    """A parameter, or a compressed module's stand-in for one, with the `layout` of its data."""

    value: Tensor
    layout: Layout | None = None
    names: list[str] = dataclasses.field(default_factory=list)

    def layer(self) -> Layer:
        """What is known of it without a graph."""
        shape, dtype = self.value.shape, self.value.dtype
        layer = Layer(self.names[0], shape=tuple(shape), bits=8.0 * dtype.itemsize)
        layer.format = str(dtype).removeprefix("torch.")
        layer.dense_bytes = layer.stored_bytes = shape.numel() * dtype.itemsize
        if self.layout is not None:
            layer.store_as([self.layout] * shape[:-2].numel())
        return layer


def weights_of(model: nn.Module) -> dict[int, ModelWeight]:
    """By the `id` of the tensor that a graph is given."""
    weights: dict[int, ModelWeight] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        weights.setdefault(id(parameter), ModelWeight(parameter)).names.append(name)
    for name, packed in packed_weights(model).items():
        weight = ModelWeight(attribute(model, name), packed.layout)
        weights.setdefault(id(packed.data), weight).names.append(name)
    return weights


class Names:
    """Turns a graph's names, which start where Dynamo began to trace, into the model's."""

    def __init__(
        self, graph: fx.Graph, inputs: Sequence[Any], weights: Mapping[int, ModelWeight]
    ) -> None:
        pairs = zip(graph.find_nodes(op="placeholder"), map(id, inputs), strict=True)
        self.weights = {node.meta["source"]: weights[key] for node, key in pairs if key in weights}
        prefixes = (
            name.removesuffix(local)
            for source, weight in self.weights.items()
            for name in weight.names
            if name.endswith(local := source.removesuffix("_packed"))
        )
        self._prefix = next(prefixes, "")

    def module(self, local: str) -> str:
        return (self._prefix + local).rstrip(".")

    def weight(self, sources: Sequence[str]) -> str | None:
        """A weight that is made from several parameters goes by the largest."""
        known = [self.weights[source] for source in sources if source in self.weights]
        return max(known, key=lambda each: each.value.numel()).names[0] if known else None


def ffn_roles(gm: fx.GraphModule) -> dict[str, str]:
    """The kind of each weight that belongs to an FFN."""
    roles = {}
    for ffn in find_ffns(gm):
        fused = ffn.gate is not None and ffn.gate.parameters == ffn.up.parameters
        parts = (("gate", ffn.gate), ("gate+up" if fused else "up", ffn.up), ("down", ffn.down))
        for role, linear in parts:
            roles.update(dict.fromkeys(linear.parameters if linear else (), f"ffn {role}"))
    return roles


def read_layers(
    gm: fx.GraphModule, names: Names, roles: Mapping[str, str]
) -> list[tuple[str, Layer]]:
    """Each weight, attention and declined node, after the name of its node, in their order."""
    found = {layer.name: (node.name, layer) for node, layer in _weights(gm.graph, names, roles)}
    for node in gm.graph.find_nodes(op="call_function", target=attention):
        name = names.module(module_of(node)) or node.name
        found[name] = node.name, Layer(name, "attention", kernel="attention")
    at_node = dict(found.values())
    for decline in history(gm).declines:
        is_attention = decline.rule == "fuse_attention"
        name = None if is_attention else names.weight(decline.weights)
        if name not in found:
            name = names.module(decline.module) or decline.node
        blank = Layer(name, "attention" if is_attention else "unmatched")
        layer = at_node.get(decline.node) or found.setdefault(name, (decline.node, blank))[1]
        reason = f"{decline.rule}: {decline.reason}"
        if not layer.reason or (layer.kind == "unmatched" and layer.dense_bytes):
            layer.reason = reason  # It says more than which op reads the weight.
        elif reason not in layer.reason:
            layer.reason += f"; {reason}"
    order = {node.name: index for index, node in enumerate(gm.graph.nodes)}
    return sorted(found.values(), key=lambda pair: order.get(pair[0], len(order)))


def _weights(
    graph: fx.Graph, names: Names, roles: Mapping[str, str]
) -> Iterator[tuple[fx.Node, Layer]]:
    linears: dict[str | None, list[Linear]] = collections.defaultdict(list)
    lookups: dict[str, fx.Node] = {}
    stacks = {name: each.node for each in find_stack_products(graph) for name in each.parameters}
    for node in graph.nodes:
        if linear := as_linear(node):
            linears[names.weight(linear.parameters)].append(linear)
        elif node.op == "call_function" and node.target in _LOOKUPS:
            table = argument(node, _LOOKUPS[node.target])
            lookups.update(dict.fromkeys(parameters_of(table), node))
        elif node.target is packed_experts:
            stacks.update(dict.fromkeys(parameters_of(argument(node, "data")), node))
    factors = {name for uses in linears.values() for use in uses for name in use.parameters}
    for node in graph.find_nodes(op="placeholder"):
        if (weight := names.weights.get(source := node.meta["source"])) is None:
            continue
        layer = weight.layer()
        layer.sharding = node.meta.get("placed")
        if uses := linears.get(layer.name):
            layer.kind = "tied head" if source in lookups else roles.get(source, "linear")
            _describe_linear(layer, uses)
            yield uses[0].node, layer
        elif product := stacks.get(source):
            layer.kind = "experts"
            if product.target is packed_experts:
                layout = Layout.parse(argument(product, "layout"))
                layer.store_as([layout] * len(argument(product, "data").meta["val"]))
                layer.kernel = layout.spec.kernel
            elif weight.layout is not None:
                layer.reason = "each call unpacks it: the product sums over its outputs"
            yield product, layer
        elif lookup := lookups.get(source):
            layer.kind = "embedding"
            if lookup.target is packed_embedding:
                layer.store_as([Layout.parse(argument(lookup, "layout"))])
                layer.kernel = "unpack_rows"
            yield lookup, layer
        elif weight.value.dim() > 1 and source not in factors and node.users:
            op = _reader(node)
            layer.reason = f"it is read by {name_of(op)}, and not as the weight of a linear layer"
            yield op, layer


def _reader(node: fx.Node) -> fx.Node:
    """The first op that does more with a weight than to view it."""
    user = next(iter(node.users))
    return _reader(user) if user.users and node in aliased_by(user) else user


def _piece(node: Any) -> Any:
    """Equal for two uses of the same part of a weight."""
    if not isinstance(node, fx.Node) or not node.op.startswith("call"):
        return repr(node)
    return node.target, *map(_piece, node.args)


def _describe_linear(layer: Layer, uses: Sequence[Linear]) -> None:
    pieces = {_piece(use.weight): use.layout for use in uses}.values()
    layer.pieces = len(pieces)
    if all(pieces):
        layouts = [Layout.parse(str(piece)) for piece in pieces]
        layer.store_as(layouts)
        layer.kernel = layouts[0].spec.kernel
    for node in path_to_input(uses[0].input):
        if node.target is hadamard and node.meta.get(CUT):
            kind = "hadamard" if argument(node, "signed") else "prerotated"
            layer.rotation = f"{kind} {argument(node, 'block')}"
