"""Frees the scores from ops that read only their shape or type, as `ones_like(scores)` does.

Masks are often made that way, and such a reader would keep the scores from being fused away.
"""

import torch
from torch import fx

from fxlathe.passes.attention.chain import path_to
from fxlathe.passes.attention.nodes import Builder, value
from fxlathe.passes.driver import Declined, rule
from fxlathe.passes.effects import op_of
from fxlathe.passes.values import argument

aten = torch.ops.aten

_FILLS = {"ones_like": 1, "new_ones": 1, "zeros_like": 0, "new_zeros": 0}


@rule(
    *(aten.ones_like.default, aten.zeros_like.default, aten.full_like.default),
    *(aten.new_ones.default, aten.new_zeros.default, aten.new_full.default),
    *(aten.expand_as.default, aten.type_as.default),
)
def read_shape_elsewhere(node: fx.Node) -> fx.Node | None:
    op = op_of(node)
    first, scores = argument(node, "self"), argument(node, "other" if "_as" in op else "self")
    try:
        if not path_to(scores, are_weights=False):
            return None
        build, result = Builder(node), value(node)
        if op == "type_as":
            same_device = value(first).device == result.device
            return build.call(aten.to.dtype, first, result.dtype) if same_device else None
        sizes = [build.size(size, first) for size in result.shape]
    except Declined:
        return None
    if op == "expand_as":
        return build.call(aten.expand.default, first, sizes)
    amount = _FILLS[op] if op in _FILLS else argument(node, "fill_value")
    kind = {"dtype": result.dtype, "device": result.device}
    return node.graph.call_function(aten.full.default, (sizes, amount), kind)  # type: ignore[arg-type]
