"""Picks one repeated block of a graph, and lists the ops that are worth drawing."""

import collections
from typing import NamedTuple

from torch import Tensor, fx

from fxlathe._explain.drawing import Box
from fxlathe._explain.layers import Names
from fxlathe.formats.layout import Layout
from fxlathe.passes.effects import name_of
from fxlathe.passes.graphs import dotted
from fxlathe.passes.linears import as_linear, find_linears
from fxlathe.passes.values import shape_of, tensor_of
from fxlathe.passes.weights import is_weight

_ONLY_MOVE_DATA = frozenset(
    {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"}
    | {"t", "transpose", "permute", "slice", "select", "split", "chunk", "unbind", "getitem"}
    | {"to", "_to_copy", "type_as", "contiguous", "clone", "alias", "detach", "dropout"}
)


class Block(NamedTuple):
    """One repeated part of the model, before and after the passes."""

    name: str
    before: list[Box]
    after: list[Box]

    def linears(self) -> int:
        return sum(box.title.endswith("linear") for box in self.before)


def _is_ours(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "fxlathe"


def left_to_torch(graph: fx.Graph) -> list[str]:
    """The name of each op that torch computes, views and casts apart."""
    calls = (node for node in graph.nodes if node.op.startswith("call") and not _is_ours(node))
    tensors = (node for node in calls if isinstance(node.meta.get("val"), Tensor | tuple | list))
    return [name for name in map(name_of, tensors) if name not in _ONLY_MOVE_DATA]


def _modules(node: fx.Node) -> list[str]:
    return [dotted(path) for path, _ in node.meta.get("nn_module_stack", {}).values()]


def repeated_block(gm: fx.GraphModule) -> str:
    """The first numbered module, such as `layers.0`, with the most linear layers; else the root."""
    modules = (module for linear in find_linears(gm) for module in _modules(linear.node))
    counts = collections.Counter(each for each in modules if each.rpartition(".")[2].isdigit())
    return next((module for module, count in counts.most_common(1) if count > 1), "")


def _detail(node: fx.Node, names: Names) -> str:
    linear = as_linear(node)
    if linear is None or (weight := names.weight(linear.parameters)) is None:
        value = tensor_of(node)
        return "" if value is None else "x".join(map(str, shape_of(value)))
    name = weight.removesuffix(".weight").rpartition(".")[2]
    return f"{name} {Layout.parse(linear.layout).format}" if linear.layout else name


def boxes_of(graph: fx.Graph, block: str, names: Names) -> list[Box]:
    boxes: list[Box] = []
    shown_by: dict[fx.Node, tuple[int, ...]] = {}  # A view is shown by the boxes that it reads.

    def add(node: fx.Node, title: str, style: str, inputs: tuple[int, ...]) -> tuple[int, ...]:
        boxes.append(Box(title, _detail(node, names), style, inputs))
        return (len(boxes) - 1,)

    def read(source: fx.Node) -> tuple[int, ...]:
        if source not in shown_by:
            hidden = tensor_of(source) is None or is_weight(source)
            shown_by[source] = () if hidden else add(source, "input", "input", ())
        return shown_by[source]

    for node in graph.nodes:
        inside = node.op.startswith("call") and (not block or block in _modules(node))
        if not inside or is_weight(node) or isinstance(node.meta.get("val"), int):
            continue
        inputs = tuple(dict.fromkeys(at for each in node.all_input_nodes for at in read(each)))
        if inputs and name_of(node) not in _ONLY_MOVE_DATA:
            inputs = add(node, name_of(node), "ours" if _is_ours(node) else "op", inputs)
        shown_by[node] = inputs
    return boxes
