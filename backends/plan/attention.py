"""The steps of attention, and of a KV cache that it reads in place.

Tracing compares none of these ops' sizes, and their own checks are skipped here. So the plan does.
"""

from typing import Any

import torch
from torch import fx

from fxlathe.backends.plan import patterns
from fxlathe.backends.plan.builder import Builder, strided
from fxlathe.backends.plan.steps import Step, Views, present, walkable
from fxlathe.backends.plan.views import View, is_float, is_plain, size_argument
from fxlathe.kernels import native
from fxlathe.kernels.attention import attention, kernel_arguments
from fxlathe.kernels.cache import extend_cache
from fxlathe.passes.values import argument, shape_of

_MASK_TYPES = (torch.bool, *native.DTYPES)


def _attention_fits(node: fx.Node) -> bool:
    if node.target is not attention or not is_float(node) or argument(node, "k_scales") is not None:
        return False
    if present(*(argument(node, name) for name in ("scale", "softcap", "fill"))):
        return False
    q, k, v, mask, bias = (argument(node, name) for name in ("q", "k", "v", "mask", "bias"))
    if not walkable(q, k, v) or any(each.meta["val"].dim() != 4 for each in (k, v)):
        return False
    return all(
        is_plain(each)
        and each.meta["val"].dim() <= 4
        and each.meta["val"].dtype in _MASK_TYPES
        and View.of(each).dense_rows
        and shape_of(each.meta["val"])[-1:] == shape_of(k.meta["val"])[2:3]
        for each in present(mask, bias)
    )


def _is_readable(node: fx.Node, is_key: bool) -> bool:
    """Whether the kernel can take this `extend_cache` as its keys, or as its values."""
    if node.target is not extend_cache:
        return False
    cache, scales = argument(node, "cache"), argument(node, "scales")
    if scales is None:
        return walkable(cache, argument(node, "new"))
    dense = is_plain(cache) and is_plain(scales) and View.of(cache).dense_rows
    return dense and walkable(argument(node, "new")) and argument(node, "is_key") == is_key


def _read_in_place(node: fx.Node) -> bool:
    """Whether attention, which alone knows how, is all that reads this cache and its twin."""

    def reads_caches(user: fx.Node) -> bool:
        if not _attention_fits(user):
            return False
        k, v = argument(user, "k"), argument(user, "v")
        return (
            node not in (argument(user, name) for name in ("q", "mask", "bias"))
            and _is_readable(k, is_key=True)
            and _is_readable(v, is_key=False)
            and set(k.users) == set(v.users)
            and (argument(k, "scales") is None) == (argument(v, "scales") is None)
        )

    return (
        node.target is extend_cache
        and _is_readable(node, argument(node, "is_key"))
        and all(map(reads_caches, node.users))
    )


def _scales_of(node: fx.Node) -> fx.Node | None:
    return argument(node, "scales") if _read_in_place(node) else None


def _extend_cache(node: fx.Node) -> Step | None:
    if not _read_in_place(node):
        return None
    cache, scales, new = (argument(node, name) for name in ("cache", "scales", "new"))
    length, tokens = size_argument(node, "length"), shape_of(new.meta["val"])[2]
    rotary = patterns.rotary_at(new) if scales is None and len(new.users) == 1 else None
    inputs = rotary if rotary and walkable(*rotary) else (new,)

    def emit(builder: Builder, view: Views) -> None:
        slots = view(cache).narrow(2, length - tokens, tokens)
        builder.check_equal(slots.shape, shape_of(new.meta["val"]))
        builder.check_at_most(tokens, length)
        builder.check_at_most(length, view(cache).shape[2])
        if scales is None:
            op = "rotary" if inputs is rotary else "copy"
            return builder.pointwise(op, slots, *map(view, inputs))
        builder.check_equal(view(scales).shape, view(cache).shape[:3])
        factors, width = view(scales).narrow(2, length - tokens, tokens), slots.shape[3]
        factors = factors.laid_out((*factors.shape, 1), (*factors.strides, 0))
        operands = {"codes": strided(slots), "scales": strided(factors), "x": strided(view(new))}
        block = width & -width if argument(node, "is_key") else 1
        builder.call("store_int8", **operands, sizes=slots.shape, block=block)

    def held(view: Views) -> View:
        return view(cache).narrow(2, 0, length)

    return Step(present(cache, scales, *inputs), [node], emit, writes=cache, alias=held)


def _check_sizes(builder: Builder, q: View, k: View, v: View, masks: list[View]) -> None:
    batch, heads, queries, width = q.shape
    builder.check_equal((batch, *v.shape[1:3], width), k.shape)
    builder.check_equal((batch, 0), (v.shape[0], heads % k.shape[1]))
    for mask in masks:
        for size, wanted in zip(mask.shape[-2::-1], (queries, heads, batch), strict=False):
            if size != 1:
                builder.check_equal([size], [wanted])


def _attention(node: fx.Node) -> Step | None:
    if not _attention_fits(node):
        return None
    q, k, v, mask, bias = (argument(node, name) for name in ("q", "k", "v", "mask", "bias"))
    scales = [_scales_of(k), _scales_of(v)]
    scale, softcap, fill = (argument(node, name) for name in ("scale", "softcap", "fill"))

    def emit(builder: Builder, view: Views) -> None:
        y, tensors = view(node), [view(q), view(k), view(v)]
        _check_sizes(builder, view(q), view(k), view(v), list(map(view, present(mask, bias))))
        if tensors[0].dtype != y.dtype:
            tensors[0] = builder.copied(tensors[0], y.dtype)
        if tensors[1].dtype != tensors[2].dtype:
            wide = torch.float32
            tensors[1:] = [x if x.dtype == wide else builder.copied(x, wide) for x in tensors[1:]]
        arguments: list[Any] = [
            *(y, *tensors, float(scale), mask and view(mask), bias and view(bias)),
            *(size_argument(node, "diagonal"), float(softcap), fill and float(fill)),
            *(argument(node, "true_hides"), *(each and view(each) for each in scales)),
        ]
        builder.call("attention", **kernel_arguments(*arguments))

    return Step(present(q, k, v, mask, bias, *scales), [node], emit)


ATTENTION_MATCHERS = (_attention, _extend_cache)
