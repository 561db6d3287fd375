"""Reads the layers out of a graph that the passes have rewritten."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxlathe._explain.facts import Layer
from fxlathe.formats.experts import packed_experts
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import kernel_name, packed_embedding
from fxlathe.kernels.attention import attention
from fxlathe.kernels.hadamard import hadamard
from fxlathe.passes.effects import aliased_by, name_of
from fxlathe.passes.experts import find_stack_products
from fxlathe.passes.ffns import find_ffns
from fxlathe.passes.graphs import history, module_of
from fxlathe.passes.linears import Linear, as_linear
from fxlathe.passes.pieces import CUT, path_to_input
from fxlathe.passes.values import argument
from fxlathe.passes.weights import parameters_of

_LOOKUPS = {torch.ops.aten.embedding.default: "weight", packed_embedding: "data"}


class Names:
    """Turns a graph's names, which start where Dynamo began to trace, into the model's."""

    def __init__(
        self, graph: fx.Graph, inputs: Sequence[Any], aliases: Mapping[int, list[str]]
    ) -> None:
        self.weights: dict[str, str] = {}
        self.tensors: dict[str, Tensor] = {}
        prefixes = []
        for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
            if id(value) in aliases:
                source = node.meta["source"]
                self.weights[source], self.tensors[source] = aliases[id(value)][0], value
                local = source.removesuffix("_packed")
                prefixes += [n.removesuffix(local) for n in aliases[id(value)] if n.endswith(local)]
        self._prefix = prefixes[0] if prefixes else ""

    def module(self, local: str) -> str:
        return (self._prefix + local).rstrip(".")

    def largest(self, sources: Sequence[str]) -> str | None:
        """The one that names a weight which is made from several parameters."""
        known = [source for source in sources if source in self.tensors]
        return max(known, key=lambda source: self.tensors[source].numel(), default=None)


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
) -> list[tuple[str | None, Layer]]:
    """One layer for each weight, attention and declined node, in the order of the graph.

    Each comes after the name of its node, if it has one.
    """
    order = {node.name: index for index, node in enumerate(gm.graph.nodes)}
    found: dict[str, tuple[int, Layer]] = {}
    at_node: dict[str, str] = {}
    for node, layer in (*_weights(gm.graph, names, roles), *_attentions(gm.graph, names)):
        found[layer.name], at_node[node.name] = (order[node.name], layer), layer.name
    for decline in history(gm).declines:
        source = None if decline.rule == "fuse_attention" else names.largest(decline.weights)
        name = names.module(decline.module) or decline.node
        if source is not None and names.weights[source] in found:
            name = names.weights[source]
        name = at_node.get(decline.node, name)
        kind = "attention" if decline.rule == "fuse_attention" else "unmatched"
        at, layer = found.get(name, (order.get(decline.node, len(order)), Layer(name, kind)))
        reason = f"{decline.rule}: {decline.reason}"
        earlier = layer.reason if layer.kind != "unmatched" or not layer.dense_bytes else None
        if earlier:
            reason = earlier if reason in earlier else f"{earlier}; {reason}"
        found[name] = at, dataclasses.replace(layer, reason=reason)
    nodes = {name: node for node, name in at_node.items()}
    layers = (layer for _, layer in sorted(found.values(), key=lambda pair: pair[0]))
    return [(nodes.get(layer.name), layer) for layer in layers]


def _attentions(graph: fx.Graph, names: Names) -> Iterator[tuple[fx.Node, Layer]]:
    for node in graph.find_nodes(op="call_function", target=attention):
        name = names.module(module_of(node)) or node.name
        yield node, Layer(name, "attention", kernel="attention")


def _weights(
    graph: fx.Graph, names: Names, roles: Mapping[str, str]
) -> Iterator[tuple[fx.Node, Layer]]:
    linears: dict[str, list[Linear]] = collections.defaultdict(list)
    lookups: dict[str, fx.Node] = {}
    stacks = {name: each.node for each in find_stack_products(graph) for name in each.parameters}
    for node in graph.nodes:
        if (linear := as_linear(node)) and (source := names.largest(linear.parameters)):
            linears[source].append(linear)
        elif node.op == "call_function" and node.target in _LOOKUPS:
            table = argument(node, _LOOKUPS[node.target])
            lookups.update(dict.fromkeys(parameters_of(table), node))
        elif node.target is packed_experts:
            stacks.update(dict.fromkeys(parameters_of(argument(node, "data")), node))
    factors = {name for uses in linears.values() for use in uses for name in use.parameters}
    for node in graph.find_nodes(op="placeholder"):
        source = node.meta["source"]
        if source not in names.tensors:
            continue
        dense = dense_layer(names.weights[source], names.tensors[source])
        dense = dataclasses.replace(dense, sharding=node.meta.get("placed"))
        if uses := linears.get(source):
            kind = "tied head" if source in lookups else roles.get(source, "linear")
            yield uses[0].node, _linear(dense, kind, uses)
        elif source in stacks:
            yield stacks[source], _experts(dense, stacks[source])
        elif source in lookups:
            yield lookups[source], _embedding(dense, lookups[source])
        elif names.tensors[source].dim() > 1 and source not in factors and node.users:
            reader = _reader(node)
            reason = f"it is read by {name_of(reader)}, and not as the weight of a linear layer"
            yield reader, dataclasses.replace(dense, reason=reason)


def _reader(node: fx.Node) -> fx.Node:
    """The first op that does more with a weight than to view it."""
    user = next(iter(node.users))
    return _reader(user) if user.users and node in aliased_by(user) else user


def dense_layer(name: str, tensor: Tensor) -> Layer:
    return Layer(
        name,
        "unmatched",
        tuple(tensor.shape),
        str(tensor.dtype).removeprefix("torch."),
        8.0 * tensor.element_size(),
        dense_bytes=tensor.nbytes,
        stored_bytes=tensor.nbytes,
    )


def packed_layer(layer: Layer, layouts: Sequence[Layout], dtype: torch.dtype) -> Layer:
    """`layer`, stored as these pieces."""
    stored, count = sum(each.nbytes for each in layouts), sum(e.rows * e.cols for e in layouts)
    first = layouts[0]
    if layer.format == "uint8":  # A compressed module's buffer, which stands for a dense weight.
        shape = (first.rows, first.cols) if len(layouts) == 1 else None
        layer = dataclasses.replace(layer, shape=shape, dense_bytes=count * dtype.itemsize)
    rotation = f"hadamard {first.block}" if first.block > 1 else None
    return dataclasses.replace(
        layer, format=first.format, bits=8 * stored / count, rotation=rotation, stored_bytes=stored
    )


def _embedding(dense: Layer, node: fx.Node) -> Layer:
    layer = dataclasses.replace(dense, kind="embedding")
    if node.target is not packed_embedding:
        return layer
    layer = packed_layer(layer, [Layout.parse(argument(node, "layout"))], argument(node, "dtype"))
    return dataclasses.replace(layer, kernel="unpack_rows")


def _experts(dense: Layer, node: fx.Node) -> Layer:
    layer = dataclasses.replace(dense, kind="experts")
    if node.target is not packed_experts:
        reads_packed = dense.format == "uint8"
        reason = "each call unpacks it: the product sums over its outputs" if reads_packed else None
        return dataclasses.replace(layer, reason=reason)
    layout, count = Layout.parse(argument(node, "layout")), len(argument(node, "data").meta["val"])
    layer = packed_layer(layer, [layout] * count, node.meta["val"].dtype)
    shape = layer.shape or (count, layout.rows, layout.cols)
    return dataclasses.replace(layer, shape=shape, kernel=kernel_name(layout))


def _piece(node: Any) -> Any:
    """Equal for two uses of the same part of a weight."""
    if not isinstance(node, fx.Node) or not node.op.startswith("call"):
        return repr(node)
    return node.target, *map(_piece, node.args)


def _linear(dense: Layer, kind: str, uses: Sequence[Linear]) -> Layer:
    pieces = list({_piece(use.weight): use for use in uses}.values())
    layer = dataclasses.replace(dense, kind=kind, pieces=len(pieces))
    if all(piece.layout for piece in pieces):
        layouts = [Layout.parse(str(piece.layout)) for piece in pieces]
        layer = packed_layer(layer, layouts, uses[0].node.meta["val"].dtype)
        layer = dataclasses.replace(layer, kernel=kernel_name(layouts[0]))
    for node in path_to_input(uses[0].input):
        if node.target is hadamard and node.meta.get(CUT):
            kind = "hadamard" if argument(node, "signed") else "prerotated"
            layer = dataclasses.replace(layer, rotation=f"{kind} {argument(node, 'block')}")
    return layer
