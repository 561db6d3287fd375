"""The ops that read a stack of packed weights: `packed_experts` and `unpack_stack`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxlathe.formats import gpu_products
from fxlathe.formats.layout import Layout
from fxlathe.formats.linear import check_operands, packed_linear, unpack
from fxlathe.kernels import native
from fxlathe.kernels.library import DEFINITIONS, Op, define


def _check_stack(data: Tensor, text: str, dtype: torch.dtype, **operands: Tensor) -> Layout:
    check_operands(layout := Layout.parse(text), dtype, **operands)
    if data.dtype != torch.uint8 or data.shape[1:] != (layout.nbytes,) or not data.shape[0]:
        raise ValueError(
            f"a stack of weights packed as {layout} is one or more rows of {layout.nbytes} uint8 "
            f"bytes, not {data.dtype} of shape {tuple(data.shape)}."
        )
    return layout


def _unpack_each(unpack: Op, data: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    _check_stack(data, layout, dtype)
    return torch.stack([unpack(part, layout, dtype) for part in data.unbind()])


def _unpack_fake(data: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    parsed = _check_stack(data, layout, dtype)
    return data.new_empty((data.shape[0], parsed.rows, parsed.cols), dtype=dtype)


unpack_stack = define(
    "unpack_stack(Tensor data, str layout, ScalarType dtype) -> Tensor",
    aten=functools.partial(_unpack_each, DEFINITIONS[unpack]),
    cpu=functools.partial(_unpack_each, unpack),
    gpu=functools.partial(_unpack_each, unpack),
    fake=_unpack_fake,
)


def _checked(x: Tensor, data: Tensor, experts: Tensor, text: str) -> tuple[Layout, torch.Size]:
    """The layout, and the shape that the rows of `x` and their experts broadcast to."""
    layout, rows = _check_stack(data, text, x.dtype, x=x, ids=experts), x.shape[:-1]
    return layout, rows if rows == experts.shape else torch.broadcast_shapes(rows, experts.shape)


def _masked_sum(product: Callable[[Tensor], Tensor], data: Tensor, experts: Tensor) -> Any:
    """Runs every expert on every row, so that no shape depends on the routing."""
    y: Any = 0
    for index, part in enumerate(data.unbind()):
        y = torch.where(experts[..., None] == index, product(part), y)
    return y


def _experts_aten(x: Tensor, data: Tensor, experts: Tensor, layout: str) -> Any:
    _checked(x, data, experts, layout)
    linear = DEFINITIONS[packed_linear]
    return _masked_sum(lambda part: linear(x, part, None, layout), data, experts).contiguous()


def experts_arguments(y: Any, experts: Any, layout: Layout, **operands: Any) -> native.Arguments:
    """Those of the kernel `experts`, for contiguous tensors or a plan's views of them."""
    rows = {"y": y, "type": y.dtype, "experts": experts, "rows": experts.numel()}
    stack = {"shape": layout.shape_argument, "bytes": layout.nbytes, "outputs": layout.rows}
    unused = dict.fromkeys(("data", "table", "factor", "activation", "bias"))
    return {**rows, **stack, **unused, **operands}


def repeats_of(rows: Sequence[Any], shape: Sequence[Any]) -> Any:
    """How often each of `rows` comes in turn when broadcast to `shape`. None if they alternate."""
    kept = [*[1] * (len(shape) - len(rows)), *rows]
    while kept and kept[-1] == 1:
        kept.pop()
    return math.prod(shape[len(kept) :]) if kept == [*shape[: len(kept)]] else None


def spread(
    x: Tensor, experts: Tensor, shape: Sequence[int], repeats: int = 1
) -> tuple[Tensor, Tensor, int]:
    """Rows, an expert for each element of `shape`, and how often each row then comes in turn."""
    if math.prod(x.shape[:-1]) * repeats != (count := math.prod(shape)):
        repeats = repeats_of(x.shape[:-1], shape)
        x, repeats = (x.expand(*shape, -1), 1) if repeats is None else (x, repeats)
    return x, experts if experts.numel() == count else experts.expand(shape), repeats


def _experts_cpu(x: Tensor, data: Tensor, experts: Tensor, layout: str) -> Tensor:
    parsed, shape = _checked(x, data, experts, layout)
    if x.dtype not in native.DTYPES:
        return _experts_cpu(x.float(), data, experts, layout).to(x.dtype)
    x, experts, repeats = spread(x, experts, shape)
    experts, y = experts.long().contiguous(), x.new_empty((*shape, parsed.rows))
    rows = {"data": x.contiguous(), "type": x.dtype, "stride": parsed.cols}
    if y.numel():
        given = {"x": rows, "repeats": repeats, "data": data.contiguous(), "count": len(data)}
        native.run("experts", **experts_arguments(y, experts, parsed, **given))
    return y


def _experts_gpu(x: Tensor, data: Tensor, experts: Tensor, layout: str) -> Tensor:
    parsed, shape = _checked(x, data, experts, layout)
    if x.dtype not in native.DTYPES:
        return _experts_gpu(x.float(), data, experts, layout).to(x.dtype)
    x, experts, repeats = spread(x, experts, shape)
    call = gpu_products.Experts(x, data, experts, parsed, x.dtype, repeats)
    return gpu_products.experts(call, _experts_aten).view(*shape, parsed.rows)


def _experts_fake(x: Tensor, data: Tensor, experts: Tensor, layout: str) -> Tensor:
    parsed, shape = _checked(x, data, experts, layout)
    return x.new_empty((*shape, parsed.rows))


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, str], output: Tensor) -> None:
    x, ctx.data, experts, ctx.layout = inputs
    ctx.shape, ctx.experts = x.shape, experts.clone()


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    weight = functools.partial(unpack, layout=ctx.layout, dtype=grad.dtype)
    experts = ctx.experts.expand(grad.shape[:-1])
    if type(grad) is not Tensor or grad.is_meta:  # A trace cannot see which experts were picked.
        to_x = _masked_sum(lambda part: grad @ weight(part), ctx.data, experts)
    else:
        to_x = grad.new_zeros((*experts.shape, ctx.shape[-1]))
        for index in set(experts.unique().tolist()).intersection(range(len(ctx.data))):
            to_x[experts == index] = grad[experts == index] @ weight(ctx.data[index])
    return to_x.sum_to_size(ctx.shape), None, None, None


# `y[i] = x[i] @ weights[experts[i]].T`, where the rows of `x` and `experts` broadcast. A row whose
# expert is not in the stack gives zeros.
packed_experts = define(
    "packed_experts(Tensor x, Tensor data, Tensor experts, str layout) -> Tensor",
    aten=_experts_aten,
    cpu=_experts_cpu,
    gpu=_experts_gpu,
    fake=_experts_fake,
    backward=(_remember, _backward),
)
