"""Replaces fxlathe's ops by their definitions in plain aten."""

import torch
from torch import fx

from fxlathe.kernels.hadamard import hadamard
from fxlathe.kernels.library import DEFINITIONS
from fxlathe.passes.aten import to_aten
from fxlathe.passes.driver import Program, rewrite, rule
from fxlathe.passes.graphs import module_of
from fxlathe.passes.normalise import normalised
from fxlathe.passes.pieces import DECOMPOSED
from fxlathe.passes.values import Values, argument

aten = torch.ops.aten


def decompose(gm: Program) -> fx.GraphModule:
    """A copy of `gm` that runs, and whose export loads, where fxlathe is not installed."""
    source = normalised(gm, recompile=False)
    for node in source.graph.find_nodes(op="call_function", target=hadamard, sort=False):
        node.meta["custom"] = node.meta.get("custom", {}) | {DECOMPOSED: argument(node, "signed")}
    had_shapes = all("val" in node.meta for node in source.graph.find_nodes(op="placeholder"))
    if not had_shapes:
        _flatten_transforms(source)
    copy = to_aten(source, definitions=DEFINITIONS, recompile=False)
    if not had_shapes:
        _forget_shapes(copy)
    for module in copy.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if node.target in DEFINITIONS:
                raise ValueError(
                    f"cannot decompose {node.target} in {module_of(node) or node.name}: it needs "
                    "known shapes, outside any higher-order op. For a graph without shapes, call "
                    "fxlathe.trace(gm, *example_inputs) first."
                )
    copy.recompile()
    return copy


def _flatten_transforms(gm: fx.GraphModule) -> None:
    """Gives each transform an input of known rank: its definition is the same for any rows."""
    values = Values(gm.graph)

    @rule(hadamard)
    def flatten_transform(node: fx.Node) -> fx.Node | None:
        x, call = node.all_input_nodes[0], node.graph.call_function
        if "val" in x.meta or not node.meta.get("dtype"):
            return None
        flat = call(aten.reshape.default, (x, [-1, node.meta["width"]]))
        like = torch.empty(2, node.meta["width"], dtype=node.meta["dtype"])
        flat.meta["val"] = values.fake(like)
        return call(aten.reshape_as.default, (call(hadamard, (flat, *node.args[1:])), x))

    rewrite(gm, [flatten_transform], recompile=False)


def _forget_shapes(gm: fx.GraphModule) -> None:
    for node in gm.graph.nodes:
        if any("val" not in source.meta for source in node.all_input_nodes):
            node.meta.pop("val", None)
