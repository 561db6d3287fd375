"""The steps of attention and its cache.

Tracing compares none of their sizes, and the ops' own checks are skipped here. So the plan does.
"""

import dataclasses
from typing import Any

import sympy
import torch
from torch import fx

from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.layers import cast, common_type
from fxlathe.backends.plan.rows import copied, require_rows, rotate, strided
from fxlathe.backends.plan.steps import Traits, step
from fxlathe.backends.plan.views import Size, View, same
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import packed_linear
from fxlathe.kernels import native
from fxlathe.kernels.attention import attention, kernel_arguments
from fxlathe.passes.effects import op_of
from fxlathe.passes.fusion.cache import append_to_cache
from fxlathe.passes.fusion.linears import linear, siblings
from fxlathe.passes.fusion.nodes import SAME_ORDER, require

aten = torch.ops.aten


@step(append_to_cache)
def _append(
    plan: Builder, _: View, cache: View, scales: Any, new: View, length: Any, *rest: Any
) -> Traits:
    is_key, cos, sin = rest
    require_rows(None if scales else cache, new, cos, sin)
    require(cache.dense_rows, "the last dimension of the cache is not dense")
    tokens, width = new.shape[2:]
    slots = cache.narrow(2, length - tokens, tokens)
    plan.check_equal(slots.shape, new.shape)
    plan.check_at_most(tokens, length)
    plan.check_at_most(length, cache.shape[2])
    if scales:
        plan.check_equal(scales.shape, cache.shape[:3])
        factors = scales.narrow(2, length - tokens, tokens)
        factors = factors.laid_out((*factors.shape, 1), (*factors.strides, 0))
        operands = {"codes": strided(slots), "scales": strided(factors), "x": strided(new)}
        block = width & -width if is_key else 1
        plan.call("store_int8", **operands, sizes=slots.shape, block=block)
    elif cos:
        rotate(plan, slots, new, cos, sin)
    else:
        plan.assign(slots, new)
    return Traits(result=dataclasses.replace(cache.narrow(2, 0, length), scales=scales))


def _only_rounded(node: fx.Node) -> bool:
    """Whether all that reads a result is a layer that rounds it to int8."""

    def rounds(user: fx.Node) -> bool:
        if op_of(user) in {*SAME_ORDER, "transpose", "permute"}:
            return _only_rounded(user)
        layers = user.target in (packed_linear, linear, siblings) and user.args[0] is node
        if not layers or node in user.kwargs.values():
            return False
        texts: Any = [user.args[3]] if user.target is packed_linear else user.args[3]
        return all(Layout.parse(text).rounds_inputs for text in texts)

    return all(rounds(user) for user in node.users if user.target is not aten.sym_size.int)


def _beside_scores(plan: Builder, mask: View, scores: tuple[Size, ...]) -> View:
    """A mask, a bias or sinks, with dense rows. It may broadcast along its other axes."""
    require(mask.dtype in (torch.bool, *native.DTYPES), f"a mask is of {mask.dtype}")
    whole = 0 < len(mask.shape) <= 4 and (mask.shape[-1] != 1 or scores[-1] == 1)
    require(whole, "a mask does not have a value for each key")
    plan.check_equal(mask.shape[-1:], scores[-1:])
    mask = mask if mask.dense_rows else copied(plan, mask, mask.dtype)
    strides = list(mask.strides)
    for axis in range(-len(strides), -1):
        size, wanted = mask.shape[axis], scores[axis]
        if getattr(size, "args", ()) and not same(size, wanted):  # A formula may turn out to be 1.
            plan.check_equal([(size - 1) * (wanted - size)], [0])
            strides[axis] *= sympy.Min(size - 1, 1)
        elif size != 1:
            plan.check_equal([size], [wanted])
    return mask.laid_out(mask.shape, strides)


@step(attention)
def _attention(plan: Builder, y: View, q: View, k: View, v: View, *rest: Any, **named: Any) -> None:
    names = ("scale", "mask", "bias", "diagonal", "softcap", "fill", "true_hides")
    options = dict(zip((*names, "k_scales", "v_scales", "sinks"), rest, strict=False)) | named
    require_rows(y, q, *(each for each in (k, v) if not each.scales))
    reals = filter(None, map(options.get, ("scale", "softcap", "fill")))
    require(all(isinstance(x, int | float) for x in reals), "its scale is not a constant")
    require(len(k.shape) == len(v.shape) == 4, "its keys or values do not have 4 dimensions")
    batch, heads, queries, width = q.shape
    require(width != 0, "its heads are empty")
    plan.check_equal((batch, *v.shape[1:3], width), k.shape)
    plan.check_equal((batch, 0), (v.shape[0], heads % k.shape[1]))
    for name in filter(options.get, ("mask", "bias", "sinks")):
        keys = 1 if name == "sinks" else k.shape[2]
        options[name] = _beside_scores(plan, options[name], (batch, heads, queries, keys))
    q, kv_type = cast(plan, q, y.dtype), common_type(k, v)
    options |= {"k_scales": k.scales, "v_scales": v.scales}
    k, v = cast(plan, k, kv_type), cast(plan, v, kv_type)
    arguments = kernel_arguments(y, q, k, v, **options)
    plan.call("attention", **arguments | {"coarse": _only_rounded(plan.node)})
