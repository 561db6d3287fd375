"""The steps of norms, packed weights, attention and its cache."""

import dataclasses
from typing import Any

import torch

from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.elementwise import copied, elementwise, require_rows, strided
from fxlathe.backends.plan.steps import Traits, step
from fxlathe.backends.plan.views import View, as_rows, temporary
from fxlathe.formats.experts import experts_arguments, packed_experts
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import linear_arguments, packed_embedding, packed_linear, rows_arguments
from fxlathe.kernels import native
from fxlathe.kernels.attention import attention, kernel_arguments
from fxlathe.passes.experts import IN_ORDER
from fxlathe.passes.fusion.cache import append_to_cache
from fxlathe.passes.fusion.linears import linear, siblings
from fxlathe.passes.fusion.nodes import require
from fxlathe.passes.fusion.rowwise import norm
from fxlathe.passes.values import argument


def _common_type(*views: View | None) -> torch.dtype:
    """For operands that a kernel takes in one type."""
    types = {view.dtype for view in views if view}
    return types.pop() if len(types) == 1 else torch.float32


def _cast(plan: Builder, x: Any, dtype: torch.dtype) -> Any:
    return copied(plan, x, dtype) if x and x.dtype != dtype else x


def _dense(plan: Builder, x: Any, dtype: torch.dtype) -> Any:
    return copied(plan, x, dtype) if x and not (x.dtype == dtype and x.contiguous) else x


def _layout(data: View, text: str) -> Layout:
    require(data.contiguous, "the packed weight is not contiguous")
    return Layout.parse(text)


def _norm_argument(
    plan: Builder, dtype: torch.dtype, kind: str, weight: Any, bias: Any, epsilon: float
) -> dict[str, Any]:
    weight, bias = _cast(plan, weight, dtype), _cast(plan, bias, dtype)
    return {"kind": kind, "weight": weight, "bias": bias, "epsilon": epsilon}


@step(norm)
def _norm(plan: Builder, y: View, x: View, kind: str, weight: Any, bias: Any, eps: float) -> None:
    require_rows(y, x, weight, bias)
    y, x = as_rows([y, x], keep_width=True)
    dtype = _common_type(weight, bias)
    given = _norm_argument(plan, dtype, kind, weight, bias, eps)
    plan.call("norm", y=strided(y), x=strided(x), sizes=y.shape, norm=given, parameter_type=dtype)


@step(packed_linear)
def _linear(plan: Builder, y: View, x: View, data: View, bias: Any, layout: str) -> None:
    _linears(plan, y, x, [data], [bias], [layout])


@step(linear, siblings)
def _linears(
    plan: Builder, result: Any, x: View, datas: Any, biases: Any, texts: Any, **extras: Any
) -> None:
    results = result if isinstance(result, list) else [result]
    kind, weight, bias, residual = map(extras.get, ("norm", "weight", "bias", "residual"))
    require_rows(*results, x, *biases, weight, bias, residual)
    require(all(y.contiguous for y in results), "its result is not contiguous")
    layouts = list(map(_layout, datas, texts))
    if len(x.axes(-1)) > 1:
        x = copied(plan, x, x.dtype)
    [(rows, (x_stride,))] = x.axes(-1) or [(1, (0,))]
    y_type, dtype = _common_type(*results, residual), _common_type(*biases, weight, bias)
    ys = [y if y.dtype == y_type else temporary(y.shape) for y in results]
    residual = _dense(plan, residual, y_type)
    arguments = linear_arguments(
        *(x, rows, x_stride, ys, datas, [_cast(plan, each, dtype) for each in biases], layouts),
        parameter_type=dtype,
        norm=kind and _norm_argument(plan, dtype, kind, weight, bias, extras["eps"]),
        activation=extras.get("activation"),
        gated=extras.get("gate", False),
        residual=residual,
    )
    plan.call(layouts[0].spec.kernel, **arguments)
    for wanted, y in zip(results, ys, strict=True):
        if y is not wanted:
            elementwise(plan, "copy", wanted, y)


@step(packed_embedding)
def _embedding(plan: Builder, y: View, ids: View, data: View, text: str, _: torch.dtype) -> None:
    require(y.dtype in native.DTYPES, f"the kernel takes no {y.dtype}")
    require(ids.dtype == torch.int64 and ids.contiguous, "its indices are not dense int64")
    layout = _layout(data, text)
    fault = plan.fault(f"an index is out of range for an embedding of {layout.rows} rows.")
    plan.call("unpack_rows", **rows_arguments(y, ids, data, layout, fault))


@step(packed_experts)
def _experts(plan: Builder, y: View, x: View, data: View, experts: View, text: str) -> None:
    in_order = argument(plan.node, "experts").meta.get(IN_ORDER)
    require(in_order, "its rows are not in order of their experts, and the op sorts them")
    require(experts.dtype == torch.int64, "its indices are not int64")
    require_rows(y, x)
    x, layout = _dense(plan, x, y.dtype), _layout(data, text)
    plan.call("experts", **experts_arguments(y, x, data, experts, layout))


# Tracing compares none of the sizes of attention and its cache, and the ops' own checks are skipped
# here. So the plan does.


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
        elementwise(plan, "rotary", slots, new, cos, sin)
    else:
        elementwise(plan, "copy", slots, new)
    return Traits(result=dataclasses.replace(cache.narrow(2, 0, length), scales=scales))


@step(attention)
def _attention(plan: Builder, y: View, q: View, k: View, v: View, *rest: Any, **named: Any) -> None:
    names = ("scale", "mask", "bias", "diagonal", "softcap", "fill", "true_hides")
    options = dict(zip(names, rest, strict=False)) | named
    require_rows(y, q, *(each for each in (k, v) if not each.scales))
    reals = filter(None, map(options.get, ("scale", "softcap", "fill")))
    require(all(isinstance(x, int | float) for x in reals), "its scale is not a constant")
    require(len(k.shape) == len(v.shape) == 4, "its keys or values do not have 4 dimensions")
    batch, heads, queries, width = q.shape
    plan.check_equal((batch, *v.shape[1:3], width), k.shape)
    plan.check_equal((batch, 0), (v.shape[0], heads % k.shape[1]))
    for mask in filter(None, map(options.get, ("mask", "bias"))):
        require(mask.dtype in (torch.bool, *native.DTYPES), f"a mask is of {mask.dtype}")
        whole = len(mask.shape) <= 4 and mask.shape[-1:] == k.shape[2:3] and mask.dense_rows
        require(whole, "a mask does not have dense rows with a value for each key")
        for size, wanted in zip(mask.shape[-2::-1], (queries, heads, batch), strict=False):
            if size != 1:
                plan.check_equal([size], [wanted])
    q, kv_type = _cast(plan, q, y.dtype), _common_type(k, v)
    options |= {"k_scales": k.scales, "v_scales": v.scales}
    k, v = _cast(plan, k, kv_type), _cast(plan, v, kv_type)
    plan.call("attention", **kernel_arguments(y, q, k, v, **options))
