"""Finds attention in all its spellings, and makes one `fxlathe::attention` node of each."""

import operator
from typing import Any

import torch
from torch import fx

from fxlathe.passes.attention.handwritten import fuse_gated_product, fuse_product
from fxlathe.passes.attention.nodes import DROPOUT, Builder, number, value
from fxlathe.passes.attention.operands import fused
from fxlathe.passes.attention.shape_readers import read_shape_elsewhere
from fxlathe.passes.driver import Declined, rule
from fxlathe.passes.effects import op_of
from fxlathe.passes.graphs import AnyGraph
from fxlathe.passes.normalise import apply_rules
from fxlathe.passes.values import argument, expression

aten = torch.ops.aten


@rule(aten.scaled_dot_product_attention, operator.getitem, name="fuse_attention")
def fuse_sdpa(root: fx.Node) -> fx.Node | None:
    call: Any = root.args[0] if root.target is operator.getitem else root
    if call is not root:
        if op_of(call) != "_scaled_dot_product_flash_attention_for_cpu" or root.args[1] != 0:
            return None
        if any(user is not root and user.users for user in call.users):
            raise Declined("its log-sum-exp is used elsewhere")
    q, k, v = (argument(call, name) for name in ("query", "key", "value"))
    if number(argument(call, "dropout_p")) != 0:
        raise Declined(DROPOUT)
    if any(value(node).is_nested for node in (q, k, v)):
        raise Declined("its tensors are nested")
    causal, scale = number(argument(call, "is_causal")), argument(call, "scale")
    if not isinstance(causal, float):
        raise Declined("is_causal is only known when the graph runs")
    build, width = Builder(root), value(q).shape[-1]
    if scale is None and expression(width):
        scale = build.compute(operator.pow, build.size(width, q), -0.5)
    scale = 1.0 if scale is None else number(scale)
    options = {"mask": argument(call, "attn_mask"), "diagonal": 0 if causal else None}
    return fused(build, q, k, v, value(root).shape[:-2], scale=scale, **options)


ATTENTION_RULES = (read_shape_elsewhere, fuse_sdpa, fuse_product, fuse_gated_product)


def fuse_attention(gm: AnyGraph) -> fx.GraphModule:
    """A copy of `gm` with one node per attention. What cannot be fused stays, with a reason."""
    return apply_rules(gm, ATTENTION_RULES)
