"""A product with packed experts as a step, so that a mixture's FFN is one native call."""

import torch
from torch import fx

from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.steps import Step, Views, walkable
from fxlathe.backends.plan.views import View, is_plain
from fxlathe.formats.experts import experts_arguments, packed_experts
from fxlathe.formats.layout import Layout
from fxlathe.passes.experts import IN_ORDER
from fxlathe.passes.values import argument


def experts_step(node: fx.Node) -> Step | None:
    if node.target is not packed_experts:
        return None
    x, data, experts = (argument(node, name) for name in ("x", "data", "experts"))
    # Other rows are better off with the op itself, which sorts them by expert first.
    if not (experts.meta.get(IN_ORDER) and walkable(node, x) and is_plain(data)):
        return None
    if View.of(experts).dtype != torch.int64 or not View.of(data).contiguous:
        return None
    layout = Layout.parse(argument(node, "layout"))

    def emit(builder: Builder, view: Views) -> None:
        rows, y = view(x), view(node)
        if rows.dtype != y.dtype or not rows.contiguous:
            rows = builder.copied(rows, y.dtype)
        builder.call("experts", **experts_arguments(y, rows, view(data), view(experts), layout))

    return Step([x, data, experts], [node], emit)
