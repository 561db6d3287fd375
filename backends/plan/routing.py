"""The steps of a mixture of experts: picking them, and their products."""

import math
from typing import Any

import torch

from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.rows import copied, require_rows
from fxlathe.backends.plan.steps import LIGHT, Traits, step
from fxlathe.backends.plan.views import View, same, temporary
from fxlathe.formats.experts import experts_arguments, packed_experts, repeats_of
from fxlathe.formats.layout import Layout
from fxlathe.passes.effects import op_of
from fxlathe.passes.fusion.experts import experts, listed_experts
from fxlathe.passes.fusion.nodes import require
from fxlathe.passes.values import argument

aten = torch.ops.aten

_ADDRESSES = 32  # As in addresses.cpp.


def _rows(plan: Builder, x: View | None) -> dict[str, Any] | None:
    """Rows that lie one stride apart."""
    if x is None:
        return None
    if len(x.axes(-1)) > 1 or not x.dense_rows:
        x = copied(plan, x, x.dtype)
    require_rows(x)
    [(_, (stride,))] = x.axes(-1) or [(1, (x.shape[-1],))]
    return {"data": x, "type": x.dtype, "stride": stride}


def _stack(plan: Builder, data: View | list[View]) -> dict[str, Any]:
    """One tensor, or one for each expert, which stay where they are."""
    if isinstance(data, View):
        require(data.contiguous, "the packed weight is not contiguous")
        return {"data": data, "count": data.shape[0]}
    require(all(each.contiguous for each in data), "a packed weight is not contiguous")
    table = temporary([len(data)], torch.int64)
    for first in range(0, len(data), _ADDRESSES):
        some = data[first : first + _ADDRESSES]
        padded = [*some, *[None] * (_ADDRESSES - len(some))]
        part = table.narrow(0, first, len(some))
        plan.call("addresses", tensors=padded, count=len(some), table=part)
    return {"table": table, "count": len(data)}


@step(packed_experts, experts, listed_experts)
def _experts(plan: Builder, y: View, x: View, data: Any, ids: View, text: str, **more: Any) -> None:
    require_rows(y)
    require(y.contiguous, "its result is not contiguous")
    repeats, rows = more.get("repeats", 1), y.shape[:-1]
    if not same(math.prod(x.shape[:-1]) * repeats, math.prod(rows)):
        repeats = repeats_of(x.shape[:-1], rows)
        x, repeats = (x.expand((*rows, x.shape[-1])), 1) if repeats is None else (x, repeats)
    ids = ids if same(ids.numel(), math.prod(rows)) else ids.expand(rows)
    ids = ids if ids.dtype == torch.int64 and ids.contiguous else copied(plan, ids, torch.int64)
    given = {name: _rows(plan, more.get(name)) for name in ("factor", "bias")}
    given |= {"x": _rows(plan, x), "repeats": repeats, "activation": more.get("activation")}
    given |= _stack(plan, data)
    plan.call("experts", **experts_arguments(y, ids, Layout.parse(text), **given))


@step(aten.topk, aten.sort)
def _top_k(plan: Builder, ys: list[View], x: View, *_: Any, **__: Any) -> Traits:
    node, (values, places) = plan.node, ys
    is_last = x.shape and argument(node, "dim") in (-1, len(x.shape) - 1)
    require(is_last, "it is not along the last dimension")
    require_rows(values)
    require(values.contiguous and places.contiguous, "its results are not contiguous")
    if op_of(node) == "sort":
        order = {"largest": argument(node, "descending"), "ties": "stable"}
    else:
        ties = "sorted" if argument(node, "sorted") else "unsorted"
        order = {"largest": argument(node, "largest"), "ties": ties}
    sizes = {"rows": math.prod(x.shape[:-1]), "cols": x.shape[-1], "k": values.shape[-1]}
    plan.check_at_most(sizes["k"], sizes["cols"])
    results = {"values": values, "type": values.dtype, "places": places}
    plan.call("top_k", x=_rows(plan, x), **sizes, **order, **results)
    return LIGHT
