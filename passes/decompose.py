"""Replaces fxlathe's ops by their definitions in plain aten."""

import torch
from torch import fx

from fxlathe.kernels.hadamard import hadamard
from fxlathe.kernels.library import DEFINITIONS
from fxlathe.passes.aten import to_aten
from fxlathe.passes.driver import rewrite, rule
from fxlathe.passes.graphs import AnyGraph, attribute, module_of
from fxlathe.passes.values import Values

aten = torch.ops.aten


def decompose(gm: AnyGraph) -> fx.GraphModule:
    """A copy of `gm` that runs, and whose export loads, where fxlathe is not installed."""
    # Only `symbolic_trace` leaves its inputs without a value.
    inputs = gm.graph.find_nodes(op="placeholder") if isinstance(gm, fx.GraphModule) else []
    had_shapes = all(node.meta.keys() & {"val", "example_value"} for node in inputs)
    if not had_shapes:
        gm = to_aten(gm)
        rewrite(gm, [flatten_transform], recompile=False)
    copy = to_aten(gm, definitions=DEFINITIONS)
    for node in () if had_shapes else copy.graph.nodes:
        if any("val" not in source.meta for source in node.all_input_nodes):
            node.meta.pop("val", None)  # It is that of the made-up rows.
    _check_plain(copy)
    copy.recompile()
    return copy


def _check_plain(gm: fx.GraphModule) -> None:
    for node in gm.graph.nodes:
        if node.op == "get_attr" and isinstance(body := attribute(gm, node.target), fx.GraphModule):
            _check_plain(body)
        elif node.target in DEFINITIONS:
            raise ValueError(
                f"cannot decompose {node.target} in {module_of(node) or node.name}: it needs "
                "known shapes, outside any higher-order op. For a graph without shapes, call "
                "fxlathe.trace(gm, *example_inputs) first."
            )


@rule(hadamard)
def flatten_transform(node: fx.Node) -> fx.Node | None:
    """Gives a transform an input of known rank: its definition is the same for any rows."""
    x, call = node.all_input_nodes[0], node.graph.call_function
    if "val" in x.meta or not node.meta.get("dtype"):
        return None
    flat = call(aten.reshape.default, (x, [-1, node.meta["width"]]))
    like = torch.empty(2, node.meta["width"], dtype=node.meta["dtype"])
    flat.meta["val"] = Values.of(node.graph).fake(like)
    return call(aten.reshape_as.default, (call(hadamard, (flat, *node.args[1:])), x))
