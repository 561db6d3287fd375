"""Reads the layers out of a graph that the passes have rewritten."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxlathe.compression.modules import packed_weights, weight_names
from fxlathe.formats.experts import packed_experts
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding
from fxlathe.formats.table import FORMATS, GRIDS
from fxlathe.kernels.attention import attention
from fxlathe.kernels.hadamard import hadamard
from fxlathe.kernels.windows import windows
from fxlathe.passes.effects import aliased_by, name_of
from fxlathe.passes.experts import find_stack_products
from fxlathe.passes.ffns import find_ffns
from fxlathe.passes.graphs import attribute, history, module_of
from fxlathe.passes.linears import as_linear
from fxlathe.passes.pieces import CUT, path_to_input
from fxlathe.passes.values import argument
from fxlathe.passes.weights import parameters_of

# The kind of layer that each of these ops is, and its argument for the weight.
_OPS: dict[Any, tuple[str, str]] = {
    packed_experts: ("experts", "data"),
    packed_embedding: ("embedding", "data"),
    torch.ops.aten.embedding.default: ("embedding", "weight"),
}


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


def layers_of(model: nn.Module) -> dict[str, Layer]:
    """What is known of each weight without a graph, under each of its names."""
    layers, packed = {}, packed_weights(model)
    for name in weight_names(model):
        if not nn.parameter.is_lazy(weight := attribute(model, name)):
            shape, dtype = weight.shape, weight.dtype
            layer = layers[name] = Layer(name, shape=tuple(shape), bits=8.0 * dtype.itemsize)
            layer.format = str(dtype).removeprefix("torch.")
            layer.dense_bytes = layer.stored_bytes = shape.numel() * dtype.itemsize
            if name in packed:
                layer.store_as([packed[name].layout] * packed[name].data.shape[:-1].numel())
    return layers


class Names:
    """Turns a graph's names, which start where Dynamo began to trace, into the model's."""

    def __init__(self, inputs: Mapping[str, Any], names: Mapping[int, list[str]]) -> None:
        self._inputs = inputs
        self._names = {source: names[id(x)] for source, x in inputs.items() if id(x) in names}
        prefixes = (
            name.removesuffix(local)
            for source, tied in self._names.items()
            for name in tied
            if name.endswith(local := source.removesuffix("_packed"))
        )
        self._prefix = next(prefixes, "")

    def module(self, local: str) -> str:
        return (self._prefix + local).rstrip(".")

    def weight(self, sources: Sequence[str]) -> str | None:
        """A weight that is made from several parameters goes by the largest."""
        known = [source for source in sources if source in self._names]
        return self._names[max(known, key=lambda x: self._inputs[x].numel())][0] if known else None


def is_ours(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) in ("fxlathe", "fxlathe_gpu")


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
    gm: fx.GraphModule, model: nn.Module, names: Names, roles: Mapping[str, str]
) -> list[tuple[str, Layer]]:
    """Each weight, attention and declined node, after the name of its node, in their order."""
    weights = _weights(gm.graph, layers_of(model), names, roles)
    found = {layer.name: (node.name, layer) for node, layer in weights}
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


class _Use(NamedTuple):
    kind: str
    node: fx.Node
    weight: fx.Node


def _uses(graph: fx.Graph) -> Iterator[_Use]:
    """Linear layers first, and lookups last."""
    yield from (_Use("linear", x.node, x.weight) for x in map(as_linear, graph.nodes) if x)
    yield from (_Use("experts", x.node, x.stack) for x in find_stack_products(graph))
    for op, (kind, weight) in _OPS.items():
        for node in graph.find_nodes(op="call_function", target=op):
            yield _Use(kind, node, argument(node, weight))


def _weights(
    graph: fx.Graph, layers: Mapping[str, Layer], names: Names, roles: Mapping[str, str]
) -> Iterator[tuple[fx.Node, Layer]]:
    uses: dict[str | None, list[_Use]] = collections.defaultdict(list)
    for use in _uses(graph):
        uses[names.weight(parameters_of(use.weight))].append(use)
    for node in graph.find_nodes(op="placeholder"):
        if (name := names.weight([node.meta["source"]])) is None:
            continue
        layer = layers[name]
        layer.sharding = node.meta.get("placed")
        if uses[name]:
            _describe(layer, uses[name], roles.get(node.meta["source"], "linear"))
            yield uses[name][0].node, layer
        elif len(layer.shape or ()) > 1 and node.users:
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


def _describe(layer: Layer, uses: Sequence[_Use], role: str) -> None:
    kind = layer.kind = uses[0].kind
    pieces = {_piece(use.weight): use for use in uses if use.kind == kind}.values()
    layer.pieces = len(pieces)
    if all(is_ours(use.node) for use in pieces):
        counts = ((use.node, use.weight.meta["val"].shape[:-1].numel()) for use in pieces)
        layouts = [Layout.parse(argument(node, "layout")) for node, n in counts for _ in range(n)]
        layer.store_as(layouts)
        layer.kernel = "unpack_rows" if kind == "embedding" else layouts[0].spec.kernel
    elif kind == "experts" and layer.format in FORMATS | GRIDS:
        layer.reason = "each call unpacks it: the product sums over its outputs"
    if uses[0].node.all_input_nodes[0].target is windows:
        layer.kind = "convolution"
    elif kind == "linear":
        layer.kind = "tied head" if uses[-1].kind == "embedding" else role
        for node in path_to_input(uses[0].node.all_input_nodes[0]):
            if node.target is hadamard and node.meta.get(CUT):
                transform = "hadamard" if argument(node, "signed") else "prerotated"
                layer.rotation = f"{transform} {argument(node, 'block')}"
