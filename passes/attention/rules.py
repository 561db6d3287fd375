"""The rules that fuse attention: one for torch's own function, one for attention by hand."""

import operator
from collections.abc import Callable

import torch
from torch import fx

from fxlathe.passes.attention.handwritten import fuse_product
from fxlathe.passes.attention.nodes import Builder, UnfusableError, constant, number, op_of, value
from fxlathe.passes.attention.operands import fused
from fxlathe.passes.attention.shape_readers import read_shape_elsewhere
from fxlathe.passes.driver import Declined, Rule, rule
from fxlathe.passes.values import argument, expression

aten = torch.ops.aten


def _fuse_sdpa(root: fx.Node) -> fx.Node | None:
    call = root
    if root.target is operator.getitem:
        call = root.all_input_nodes[0] if root.all_input_nodes else root
        if op_of(call) != "_scaled_dot_product_flash_attention_for_cpu" or root.args[1] != 0:
            return None
        if any(user is not root and user.users for user in call.users):
            raise UnfusableError("its log-sum-exp is used elsewhere")
    q, k, v = (argument(call, name) for name in ("query", "key", "value"))
    if constant(argument(call, "dropout_p")) != 0:
        raise UnfusableError("dropout is active; call model.eval() to turn it off")
    if any(value(node).is_nested for node in (q, k, v)):
        raise UnfusableError("its tensors are nested")
    causal, scale = argument(call, "is_causal"), argument(call, "scale")
    if constant(causal) is None:
        raise UnfusableError("is_causal is only known when the graph runs")
    build, width = Builder(root), value(q).shape[-1]
    if scale is None:
        scale = (
            build.compute(operator.pow, build.size(width, q), -0.5) if expression(width) else 1.0
        )
    options = {"mask": argument(call, "attn_mask"), "diagonal": 0 if constant(causal) else None}
    return fused(build, q, k, v, value(root).shape[:-2], scale=number(scale), **options)


def _rule(fuse: Callable[[fx.Node], fx.Node | None], *targets: object) -> Rule:
    @rule(*targets, name="fuse_attention")
    def declining(node: fx.Node) -> fx.Node | Declined | None:
        anchor = node.prev
        try:
            result = fuse(node)
        except UnfusableError as error:
            return Declined(str(error))
        # Views that were built only to be looked behind would count as reads of a written cache.
        new = node.prev
        while new is not anchor:
            new, last = new.prev, new
            if not last.users and last is not result:
                node.graph.erase_node(last)
        return result

    return declining


ATTENTION_RULES = (
    read_shape_elsewhere,
    _rule(_fuse_sdpa, aten.scaled_dot_product_attention, operator.getitem),
    _rule(fuse_product, aten.matmul.default, aten.linalg_matmul.default, aten.einsum.default),
    _rule(fuse_product, aten.mm.default, aten.bmm.default),
)
