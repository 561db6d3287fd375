"""Lays out one repeated block of a graph as `git log --graph` would: a row for each step.

A result runs down a lane of its own as far as its last reader, so no edge crosses a step.
"""

import collections
from typing import NamedTuple

from torch import Tensor, fx

from fxlathe._explain.layers import Names, is_ours
from fxlathe.formats.layout import Layout
from fxlathe.passes.effects import name_of
from fxlathe.passes.graphs import dotted
from fxlathe.passes.linears import as_linear, find_linears
from fxlathe.passes.values import shape_of, tensor_of
from fxlathe.passes.weights import VIEWS, is_weight

_RESHAPES = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"}
_COPIES = {"to", "_to_copy", "type_as", "contiguous", "clone", "dropout"}
_ONLY_MOVE_DATA = VIEWS | _RESHAPES | _COPIES | {"expand", "unbind"}


class Step(NamedTuple):
    title: str
    detail: str
    is_ours: bool
    inputs: tuple[int, ...]
    """The rows of the earlier steps that it reads."""


def lanes_of(steps: list[Step]) -> list[int]:
    """Each step takes the first lane that no later step still reads."""
    last_reader = {source: row for row, step in enumerate(steps) for source in step.inputs}
    lanes: list[int] = []
    for row in range(len(steps)):
        taken = {lane for source, lane in enumerate(lanes) if last_reader.get(source, 0) > row}
        lanes.append(min(set(range(row + 1)) - taken))
    return lanes


def left_to_torch(graph: fx.Graph) -> list[str]:
    """The name of each op that torch computes, views and casts apart."""
    calls = (node for node in graph.nodes if node.op.startswith("call") and not is_ours(node))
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


def steps_of(graph: fx.Graph, block: str, names: Names) -> list[Step]:
    """The ops of a block that compute on activations, and those activations that it takes in."""
    steps: list[Step] = []
    rows: dict[fx.Node, tuple[int, ...]] = {}  # A view is shown by the steps that it reads.
    for node in graph.nodes:
        inside = node.op.startswith("call") and (not block or block in _modules(node))
        if not inside or is_weight(node) or isinstance(node.meta.get("val"), int):
            continue
        for source in node.all_input_nodes:
            if source not in rows and tensor_of(source) is not None and not is_weight(source):
                rows[source] = (len(steps),)
                steps.append(Step("input", _detail(source, names), False, ()))
        read = (row for source in node.all_input_nodes for row in rows.get(source, ()))
        rows[node] = inputs = tuple(dict.fromkeys(read))
        if inputs and name_of(node) not in _ONLY_MOVE_DATA:
            rows[node] = (len(steps),)
            steps.append(Step(name_of(node), _detail(node, names), is_ours(node), inputs))
    return steps
