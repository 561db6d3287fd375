"""Finds q, k and v behind their transposes, casts, scalings and repeats, and calls the operator."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxlathe.kernels.attention import attention
from fxlathe.kernels.cache import extend_cache
from fxlathe.kernels.gpu import why_no_kernels
from fxlathe.kernels.torch_private import schema_of
from fxlathe.passes.attention.nodes import (
    Builder,
    is_copy,
    is_reshape,
    multiple,
    shape,
    value,
    without_copies,
)
from fxlathe.passes.driver import Declined
from fxlathe.passes.effects import op_of
from fxlathe.passes.values import argument, expression, tensor_of
from fxlathe.passes.weights import permutation

aten = torch.ops.aten

_BROADCASTS = frozenset({"expand", "expand_as", "broadcast_to", "repeat"})
_OPTIONS = {formal.name: formal.default_value for formal in schema_of(attention).arguments[3:]}


def _unrepeated(node: fx.Node, axis: int) -> fx.Node | None:
    """The tensor of which `node` repeats each slice along `axis` several times in a row."""
    sizes = shape(node)
    source: Any = node.args[0] if node.args else None
    if node.target is aten.repeat_interleave.self_int:
        along = argument(node, "dim")
        return source if along is not None and along % len(sizes) == axis else None
    if op_of(node) in _BROADCASTS:
        return source if shape(source) == (*sizes[:axis], 1, *sizes[axis + 1 :]) else None
    if not is_reshape(node) or op_of(wide := without_copies(source)) not in _BROADCASTS:
        return None
    single = without_copies(wide.args[0])
    if not is_reshape(single) or len(shape(single)) != len(sizes) + 1:
        return None
    source, heads = single.args[0], shape(single)[axis]
    before, after = sizes[:axis], sizes[axis + 1 :]
    fits = (
        shape(source) == (*before, heads, *after)
        and shape(single) == (*before, heads, 1, *after)
        and shape(wide) == (*before, heads, shape(wide)[axis + 1], *after)
    )
    return source if fits else None


def _behind(
    build: Builder, node: Any, *, scaled: bool, cached: bool, repeated: bool = False
) -> tuple[fx.Node, float]:
    """`node` less all that the kernel does for free, and a factor. `cached` ones may be narrow."""
    order, factor = list(range(value(node).dim())), 1.0
    while True:
        source = node.args[0] if node.args else None
        if (axes := permutation(node, len(order))) is not None:
            order = [axes[axis] for axis in order]
        elif is_copy(node):
            before, after = value(source).dtype, value(node).dtype
            if before != after and not (cached and before.itemsize == 2 and after == torch.float32):
                break
        elif scaled and (found := multiple(node)):
            source, factor = found[0], factor * found[1]
        elif not repeated or (source := _unrepeated(node, order[-3])) is None:
            break
        node = source
    return build.arrange(node, range(len(order)), order), factor


def _in_four_axes(build: Builder, node: fx.Node, leading: Sequence[Any], whole: bool) -> fx.Node:
    """Joins the leading axes to batch and heads. Unless `whole`, either may stay of size one."""
    if len(leading) <= 2:
        return build.with_rank(build.expand(node, leading, 2) if whole else node, 4)
    node = build.with_rank(node, len(leading) + 2)
    groups = []
    for part in (slice(None, -2), slice(-2, None)):
        own = shape(node)[:-2][part]
        groups.append(leading[part] if whole or any(size != 1 for size in own) else own)
    node = build.expand(node, [*groups[0], *groups[1]], 2)
    return build.reshape(node, [*map(math.prod, groups), *value(node).shape[-2:]])


def _keys_and_values(
    build: Builder, k: fx.Node, v: fx.Node, leading: Sequence[Any]
) -> tuple[fx.Node, fx.Node, float]:
    """Both in four axes with as few heads as they really have, and the keys' factor."""
    given = [build.with_rank(x, max(len(leading), 1) + 2) for x in (k, v)]
    for repeated in (len(leading) <= 2, False):
        k, factor = _behind(build, given[0], scaled=True, cached=True, repeated=repeated)
        v, _ = _behind(build, given[1], scaled=False, cached=True, repeated=repeated)
        if len(heads := {shape(k)[-3], shape(v)[-3]}) == 1:
            break
    if leading and len(heads) == 1:
        leading = [*leading[:-1], value(k).shape[-3]]
    elif leading and not heads <= {1, expression(leading[-1])}:
        raise Declined("keys and values have different numbers of heads")
    dtype = torch.promote_types(value(k).dtype, value(v).dtype)
    k, v = (_in_four_axes(build, build.cast(x, dtype), leading, True) for x in (k, v))
    return k, v, factor


def fused(
    build: Builder, q: fx.Node, k: fx.Node, v: fx.Node, leading: Sequence[Any], **options: Any
) -> fx.Node:
    """Attention of [*leading, position, width] tensors, which may broadcast or group heads."""
    is_native = (device := value(q).device).type in ("cpu", "meta")
    if not is_native and (why := why_no_kernels(device)):
        raise Declined(f"there is no kernel for {device}: {why}")
    if not all(value(x).is_floating_point() for x in (q, k, v)):
        raise Declined("queries, keys and values are not all floating-point")
    q, q_factor = _behind(build, q, scaled=True, cached=False)
    if value(q).dtype.itemsize < value(build.root).dtype.itemsize:
        q = build.cast(q, value(build.root).dtype)
    q = _in_four_axes(build, q, leading, True)
    k, v, k_factor = _keys_and_values(build, k, v, leading)
    # Only a cache needs ours. torch's have a backward pass that builds no scores.
    if (
        not is_native
        and op_of(build.root) == "scaled_dot_product_attention"
        and k.target is not extend_cache
    ):
        raise Declined("on a GPU, torch's own kernels take it")
    options["scale"] = build.compute(operator.mul, options["scale"], q_factor * k_factor)
    for name in ("mask", "bias", "sinks"):
        if options.get(name) is not None and len(leading) > 2:
            options[name] = _in_four_axes(build, options[name], leading, False)
    arguments = [options.get(name, default) for name, default in _OPTIONS.items()]
    while len(arguments) > 1 and arguments[-1] == list(_OPTIONS.values())[len(arguments) - 1]:
        arguments.pop()
    # The result has the same shape for any value of the numbers, known or not.
    known = fx.map_arg(arguments, lambda node: 1.0 if tensor_of(node) is None else node)
    result = build.call(attention, q, k, v, *known)
    result.args = (q, k, v, *arguments)
    result = build.reshape(result, [*leading, *value(result).shape[-2:]])
    return build.cast(result, value(build.root).dtype)
