"""Rules for norms, embeddings, convolutions, attention and the updates of its cache."""

import dataclasses
import operator
from typing import Any

import torch
from torch import fx

from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_embedding
from fxlathe.kernels.attention import attention
from fxlathe.kernels.cache import extend_cache
from fxlathe.passes.effects import is_random
from fxlathe.passes.values import argument, shape_of
from fxlathe.sharding_prop.local import Local
from fxlathe.sharding_prop.rule import Rule
from fxlathe.sharding_prop.rules.matrix import local_layer, packed
from fxlathe.sharding_prop.rules.terms import (
    FIRST,
    first,
    operands_of,
    result_count,
    table,
    term,
    value,
)

aten = torch.ops.aten


def _norm(node: fx.Node) -> Rule:
    each = "..." + "1" * len(argument(node, "normalized_shape"))
    operands = [each] * len(operands_of(node))
    return Rule(f"{','.join(operands)}->{','.join([each] * result_count(node))}")


def _by_sample(node: fx.Node, batched_ndim: int = 0) -> Rule | None:
    """An op that treats the samples of a batch alike, and reads its other operands whole."""
    x, *others = operands_of(node)
    if value(x).dim() < batched_ndim:
        return None
    each = "b" + "1" * (value(x).dim() - 1)
    rest = ["" if other is None else "1" * value(other).dim() for other in others]
    return Rule(f"{','.join([each, *rest])}->{each}")


def _local_lookup(local: Local) -> fx.Node:
    """Each rank looks up the ids in its own rows, and gives zeros for the others."""
    if "n" not in local.spans:
        return local_layer(local)
    if "layout" in local.arguments:
        name, count = "ids", Layout.parse(local.arguments["layout"]).rows
    else:
        name, count = "indices", shape_of(first(local.node))[0]
    rows, ids, call = local.spans["n"], local.arguments[name], local.call
    shifted = call(aten.sub.Tensor, ids, rows.start)
    valid = call(aten.eq.Tensor, ids, call(aten.clamp.default, ids, 0, count - 1))
    foreign = call(aten.ne.Tensor, shifted, call(aten.clamp.default, shifted, 0, len(rows) - 1))
    # An id that no rank has stays out of range, so that all of them raise.
    own = call(aten.masked_fill.Scalar, shifted, call(aten.logical_and.default, valid, foreign), 0)
    changes = {name: own} | ({"padding_idx": -1} if "padding_idx" in local.arguments else {})
    found = local_layer(dataclasses.replace(local, arguments=local.arguments | changes))
    return call(aten.masked_fill.Scalar, found, call(aten.unsqueeze.default, foreign, -1), 0)


_EMBEDDING = Rule("nk,...->...k", summed="n", linear=FIRST, local=_local_lookup)
_PACKED_EMBEDDING = Rule("...,nk->...k", summed="n", local=_local_lookup)


def _local_attention(local: Local) -> fx.Node:
    changes: dict[str, Any] = {}
    diagonal = local.arguments.get("diagonal")
    if "q" in local.spans and diagonal is not None:
        start = local.spans["q"].start
        symbolic = isinstance(diagonal, fx.Node)
        shifted = local.call(operator.add, diagonal, start) if symbolic else diagonal + start
        changes["diagonal"] = shifted
    if "a" in local.spans:
        heads, kv_heads = (shape_of(value(x))[1] for x in operands_of(local.node)[:2])
        served = [head // (heads // kv_heads) for head in local.spans["a"]]
        for name in ("k", "v", "k_scales", "v_scales", "key", "value"):
            if local.arguments.get(name) is not None:
                changes[name] = _heads(local, local.arguments[name], served)
    return local.same(**changes)


def _heads(local: Local, x: fx.Node, served: list[int]) -> fx.Node:
    """The KV heads that serve some query heads: a view, if each of them serves as many."""
    if len({served.count(head) for head in served}) == 1:
        return local.call(aten.slice.Tensor, x, 1, served[0], served[-1] + 1)
    return local.call(
        aten.cat.default, [local.call(aten.slice.Tensor, x, 1, at, at + 1) for at in served], 1
    )


def _attention(node: fx.Node, equation: str, whole: str = "") -> list[Rule]:
    """Heads go with their KV head. Where those are too few, every rank can keep them all."""
    heads, kv_heads = (shape_of(value(x))[1] for x in operands_of(node)[:2])
    equations = [equation]
    if isinstance(kv_heads, int) and isinstance(heads, int) and 1 < kv_heads < heads:
        equations.append(equation.replace("(hg)", "a").replace("h", "1"))
    return [
        Rule(each, whole="sd" + whole, products="bhgaqsd,bhgaqse", local=_local_attention)
        for each in equations
    ]


def _fused_attention(node: fx.Node) -> list[Rule]:
    return _attention(node, "b(hg)qd,bhsd,bhse,b(hg)qs,b(hg)qs,bhs,bhs->b(hg)qe", whole="e")


def _scaled_dot_product(node: fx.Node) -> Rule | list[Rule] | None:
    if is_random(node):
        return None
    whole = "eq" if argument(node, "is_causal") else "e"
    q, k, v = (shape_of(value(x)) for x in operands_of(node)[:3])
    if not argument(node, "enable_gqa") or q[-3:-2] == k[-3:-2] == v[-3:-2]:
        equation = "...qd,...sd,...se,...qs->...qe"
        return Rule(equation, whole="sd" + whole, products="qsd,qse")
    if len(q) == len(k) == len(v) == 4 and k[1] == v[1]:
        return _attention(node, "b(hg)qd,bhsd,bhse,b(hg)qs->b(hg)qe", whole)
    return None


def _index_select(node: fx.Node) -> Rule:
    each = term(first(node).dim(), [argument(node, "dim")])
    return Rule(f"{each},1->{each}", linear=FIRST)


def _index_copy(node: fx.Node) -> Rule:
    each = term(first(node).dim(), [argument(node, "dim")])
    return Rule(f"{each},1,{each}->{each}")


def _index_put(node: fx.Node) -> Rule | None:
    """`cache[:, :, positions] = entries`: one dimension, indexed by one vector of integers."""
    indices = argument(node, "indices")
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    if len(dims) != 1 or value(indices[dims[0]]).dim() != 1:
        return None
    each = term(first(node).dim(), dims)
    if value(argument(node, "values")).dim() > len(each):
        return None
    return Rule(f"{each},{'1,' * len(indices)}{each}->{each}")


RULES = table(
    ("layer_norm.default native_layer_norm.default rms_norm.default", _norm),
    ("group_norm.default", _by_sample),
    ("batch_norm.default", lambda node: None if argument(node, "training") else _by_sample(node)),
    ("conv1d", lambda node: _by_sample(node, 3)),
    ("conv2d", lambda node: _by_sample(node, 4)),
    ("embedding.default", _EMBEDDING),
    ("index_select.default", _index_select),
    ("scaled_dot_product_attention.default", _scaled_dot_product),
    ("index_copy.default index_copy_.default", _index_copy),
    ("index_put.default index_put_.default", _index_put),
) | {
    packed_embedding: lambda node: packed(_PACKED_EMBEDDING, node),
    attention: _fused_attention,
    extend_cache: Rule("bh11,bh1,bh11->bh11"),
}
