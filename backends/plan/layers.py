"""The steps of norms and packed weights."""

from typing import Any

import torch

from fxlathe.backends.plan.builder import Builder
from fxlathe.backends.plan.rows import copied, require_rows, strided
from fxlathe.backends.plan.steps import step
from fxlathe.backends.plan.views import View, as_rows, temporary
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import linear_arguments, packed_embedding, packed_linear, rows_arguments
from fxlathe.kernels import native
from fxlathe.passes.fusion.linears import linear, siblings
from fxlathe.passes.fusion.nodes import require
from fxlathe.passes.fusion.rowwise import norm


def common_type(*views: View | None) -> torch.dtype:
    """For operands that a kernel takes in one type."""
    types = {view.dtype for view in views if view}
    return types.pop() if len(types) == 1 else torch.float32


def cast(plan: Builder, x: Any, dtype: torch.dtype) -> Any:
    return copied(plan, x, dtype) if x and x.dtype != dtype else x


def _dense(plan: Builder, x: Any, dtype: torch.dtype) -> Any:
    return copied(plan, x, dtype) if x and not (x.dtype == dtype and x.contiguous) else x


def _layout(data: View, text: str) -> Layout:
    require(data.contiguous, "the packed weight is not contiguous")
    return Layout.parse(text)


def _norm_argument(
    plan: Builder, dtype: torch.dtype, kind: str, weight: Any, bias: Any, epsilon: float
) -> dict[str, Any]:
    weight, bias = cast(plan, weight, dtype), cast(plan, bias, dtype)
    return {"kind": kind, "weight": weight, "bias": bias, "epsilon": epsilon}


@step(norm)
def _norm(plan: Builder, y: View, x: View, kind: str, weight: Any, bias: Any, eps: float) -> None:
    x = x if x.dense_rows else copied(plan, x, x.dtype)
    require_rows(y, x, weight, bias)
    y, x = as_rows([y, x])
    dtype = common_type(weight, bias)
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
    if len(x.axes(-1)) > 1 or not x.dense_rows:
        x = copied(plan, x, x.dtype)
    require_rows(*results, x, *biases, weight, bias, residual)
    require(all(y.contiguous for y in results), "its result is not contiguous")
    layouts = list(map(_layout, datas, texts))
    [(rows, (x_stride,))] = x.axes(-1) or [(1, (0,))]
    y_type, dtype = common_type(*results, residual), common_type(*biases, weight, bias)
    ys = [y if y.dtype == y_type else temporary(y.shape) for y in results]
    residual = _dense(plan, residual, y_type)
    arguments = linear_arguments(
        *(x, rows, x_stride, ys, datas, [cast(plan, each, dtype) for each in biases], layouts),
        parameter_type=dtype,
        norm=kind and _norm_argument(plan, dtype, kind, weight, bias, extras["eps"]),
        activation=extras.get("activation"),
        gated=extras.get("gate", False),
        residual=residual,
    )
    plan.call(layouts[0].spec.kernel, **arguments)
    for wanted, y in zip(results, ys, strict=True):
        if y is not wanted:
            plan.assign(wanted, y)


@step(packed_embedding)
def _embedding(plan: Builder, y: View, ids: View, data: View, text: str, _: torch.dtype) -> None:
    require(y.dtype in native.DTYPES, f"the kernel takes no {y.dtype}")
    ids, layout = _dense(plan, ids, torch.int64), _layout(data, text)
    fault = plan.fault(f"an index is out of range for an embedding of {layout.rows} rows.")
    plan.call("unpack_rows", **rows_arguments(y, ids, data, layout, fault))
