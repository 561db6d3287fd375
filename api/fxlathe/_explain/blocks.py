"""Picks one repeated block of a graph, and lists the steps that are worth drawing."""

import collections

from torch import Tensor, fx

from fxlathe._explain.facts import Block, Step
from fxlathe._explain.reading import Names
from fxlathe.formats.layout import Layout
from fxlathe.passes.effects import name_of
from fxlathe.passes.graphs import dotted
from fxlathe.passes.linears import as_linear, find_linears
from fxlathe.passes.values import shape_of, tensor_of
from fxlathe.passes.weights import is_weight

_MOST_STEPS = 120
_ONLY_MOVE_DATA = frozenset(
    {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"}
    | {"t", "transpose", "permute", "slice", "select", "split", "chunk", "unbind", "getitem"}
    | {"to", "_to_copy", "type_as", "contiguous", "clone", "alias", "detach", "dropout"}
)


def left_to_torch(graph: fx.Graph) -> list[str]:
    """The name of each op that torch computes, views and casts apart."""
    calls = (node for node in graph.nodes if node.op.startswith("call"))
    tensors = (node for node in calls if isinstance(node.meta.get("val"), Tensor | tuple | list))
    theirs = (node for node in tensors if getattr(node.target, "namespace", None) != "fxlathe")
    return [name for name in map(name_of, theirs) if name not in _ONLY_MOVE_DATA]


def _modules(node: fx.Node) -> list[str]:
    return [dotted(path) for path, _ in node.meta.get("nn_module_stack", {}).values()]


def _repeated_block(gm: fx.GraphModule) -> str:
    """The first numbered module, such as `layers.0`, with the most linear layers; else the root."""
    counts = collections.Counter(
        module
        for linear in find_linears(gm)
        for module in _modules(linear.node)
        if module.rpartition(".")[2].isdigit()
    )
    return next((module for module, count in counts.most_common(1) if count > 1), "")


def _detail(node: fx.Node, names: Names) -> str:
    linear = as_linear(node)
    if linear is None or (source := names.largest(linear.parameters)) is None:
        value = tensor_of(node)
        return "" if value is None else "x".join(map(str, shape_of(value)))
    name = names.weights[source].removesuffix(".weight").rpartition(".")[2]
    return f"{name} {Layout.parse(linear.layout).format}" if linear.layout else name


def _steps(gm: fx.GraphModule, block: str, names: Names) -> list[Step]:
    steps: list[Step] = []
    places: dict[fx.Node, tuple[int, ...]] = {}

    def add(step: Step) -> tuple[int, ...]:
        steps.append(step)
        return (len(steps) - 1,)

    def read(source: fx.Node) -> tuple[int, ...]:
        if source not in places:
            hidden = tensor_of(source) is None or is_weight(source)
            places[source] = () if hidden else add(Step("input", _detail(source, names), False, ()))
        return places[source]

    for node in gm.graph.nodes:
        if not node.op.startswith("call") or (block and block not in _modules(node)):
            continue
        if is_weight(node) or isinstance(node.meta.get("val"), int):
            places[node] = ()
            continue
        inputs = tuple(dict.fromkeys(at for each in node.all_input_nodes for at in read(each)))
        if name_of(node) in _ONLY_MOVE_DATA or not inputs:
            places[node] = inputs
        else:
            ours = getattr(node.target, "namespace", None) == "fxlathe"
            places[node] = add(Step(name_of(node), _detail(node, names), ours, inputs))
    return steps


class BlockSketch:
    """Collects one graph's block as it is before the passes, and after."""

    def __init__(self) -> None:
        self._local = self._name = ""
        self._stages: list[list[Step]] = []

    def add(self, gm: fx.GraphModule, names: Names) -> None:
        if not self._stages:
            self._local = _repeated_block(gm)
            self._name = names.module(self._local)
        self._stages.append(_steps(gm, self._local, names))

    @property
    def weight(self) -> int:
        """How much there is to see."""
        return sum(step.op.endswith("linear") for step in self._stages[0])

    def block(self) -> Block:
        before, after = self._stages
        omitted = max(len(before), len(after), _MOST_STEPS) - _MOST_STEPS
        return Block(self._name, before[:_MOST_STEPS], after[:_MOST_STEPS], omitted)
