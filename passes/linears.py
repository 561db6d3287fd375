"""Finds the linear layers of a graph."""

import dataclasses
from typing import Any, cast

import torch
from torch import fx

from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_linear
from fxlathe.passes.driver import Declined
from fxlathe.passes.graphs import WHOLE, AnyGraph, module_of
from fxlathe.passes.normalise import as_normalised
from fxlathe.passes.values import argument, shape_of, tensor_of
from fxlathe.passes.weights import parameters_of

LINEAR_OPS = (torch.ops.aten.linear.default, packed_linear)
NOT_A_LAYER = Declined("the weight is not a matrix computed from parameters alone")


@dataclasses.dataclass(frozen=True)
class Linear:
    """One call of a linear layer: `node` computes `input @ weight.T + bias`."""

    node: fx.Node
    input: fx.Node
    weight: fx.Node
    """`[out_features, in_features]`, or the packed data if there is a `layout`."""
    bias: fx.Node | None
    in_features: int
    out_features: int
    parameters: tuple[str, ...]
    """The names of the parameters that the weight is computed from."""
    layout: str | None = None
    """How the weight is packed, if it is."""

    @property
    def name(self) -> str:
        """The name of the weight's parameter."""
        return self.parameters[0]

    @property
    def module(self) -> str:
        """The name of the module that runs the layer."""
        return module_of(self.node)

    @property
    def whole_shape(self) -> Any:
        """The output and input features before any split."""
        return self.node.meta.get(WHOLE, (self.out_features, self.in_features))


def as_linear(node: object) -> Linear | None:
    """A node of a normalised graph as a linear layer, if it is one."""
    if not isinstance(node, fx.Node) or node.target not in LINEAR_OPS:
        return None
    x, weight, bias = cast(Any, (*node.args, node.kwargs.get("bias"))[:3])
    value, parameters = tensor_of(weight), parameters_of(weight)
    if node.target is packed_linear and parameters:
        layout = Layout.parse(argument(node, "layout"))
        return Linear(node, x, weight, bias, layout.cols, layout.rows, parameters, str(layout))
    if value is None or value.dim() != 2 or not parameters:
        return None
    rows, cols = shape_of(value)
    if not isinstance(rows, int) or not isinstance(cols, int):
        return None
    return Linear(node, x, weight, bias, cols, rows, parameters)


def find_linears(gm: AnyGraph) -> list[Linear]:
    """Every linear layer in any spelling, in the order of execution.

    The nodes are those of `gm` if it came from `trace` or a pass. Otherwise they belong to a
    normalised copy. Either way `apply_rules` shows its rules nodes of the same names.
    """
    return [linear for node in as_normalised(gm).graph.nodes if (linear := as_linear(node))]
