"""The ops that read a packed weight: `packed_linear`, `packed_embedding` and `unpack`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxlathe.formats import gpu_products
from fxlathe.formats.layout import STEP_COLS, Layout
from fxlathe.formats.panels import check_data, disassemble
from fxlathe.kernels import gpu, native
from fxlathe.kernels.hadamard import hadamard
from fxlathe.kernels.library import DEFINITIONS, define

_SMALLEST_PEAK = 2.0**-100  # Keeps the reciprocal of a row's largest activation finite.
MOST_WEIGHTS = 3
"""How many layers of one input and shape a linear kernel computes at once."""


def check_operands(
    layout: Layout, dtype: torch.dtype, x: Tensor | None = None, ids: Tensor | None = None
) -> None:
    """`x` is what the weight multiplies, and `ids` pick its rows, or experts."""
    if not dtype.is_floating_point:
        raise TypeError(f"a packed weight computes in a floating-point type, not in {dtype}.")
    if ids is not None and ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"rows and experts are picked by int32 or int64 indices, not {ids.dtype}.")
    if x is not None and (not (shape := x.shape) or shape[-1] != layout.cols):
        raise ValueError(
            f"a layer with {layout.cols} input features cannot take an input of shape {(*shape,)}."
        )


def check_ids(ids: Tensor, rows: int) -> None:
    for extreme in map(int, ids.aminmax() if ids.numel() else ()):
        if not 0 <= extreme < rows:
            raise IndexError(f"index {extreme} is out of range for an embedding of {rows} rows.")


def _stored_values(
    layout: Layout, codes: Tensor, scales: Tensor, dtype: torch.dtype, *, in_product: bool = False
) -> Tensor:
    """The rows that these parts hold, still rotated and padded."""
    spec = layout.spec
    if not layout.rounds_inputs:
        return spec.decode(codes).to(dtype) * scales
    levels = torch.tensor(spec.levels or spec.grid, dtype=torch.float32, device=codes.device)
    levels = levels.to(dtype)
    if in_product and spec.grid_steps > 1:
        levels = (levels * spec.grid_steps).round() / spec.grid_steps
    groups: Tensor = levels[codes.int()].unflatten(-1, (layout.groups, -1))
    scales = torch.unflatten(scales.to(dtype), -1, (layout.groups, -1))
    return ((groups - scales[..., 1:] if layout.zeros else groups) * scales[..., :1]).flatten(-2)


def _rows_aten(ids: Tensor | None, data: Tensor, text: str, dtype: torch.dtype) -> Tensor:
    """Without `ids`, every row."""
    check_operands(layout := Layout.parse(text), dtype, ids=ids)
    codes, scales, channels = disassemble(layout, data)
    if ids is not None:
        codes = torch.embedding(codes, ids)
        scales = torch.embedding(scales, ids) if layout.rounds_inputs else scales
    values = _stored_values(layout, codes, scales, torch.promote_types(dtype, torch.float32))
    if channels is not None and layout.ordered:
        values = values[..., channels.argsort()]
    elif channels is not None:
        values = DEFINITIONS[hadamard](values, layout.block) * channels
    return values[..., : layout.cols].to(dtype).contiguous()


def rows_arguments(y: Any, ids: Any, data: Any, layout: Layout, fault: Any) -> native.Arguments:
    """Those of the kernel `unpack_rows`, for contiguous tensors or a plan's views of them."""
    count = layout.rows if ids is None else ids.numel()
    weight = {"data": data, "rows": layout.rows, "shape": layout.shape_argument}
    return {"ids": ids, "count": count, "y": y, "type": y.dtype, "fault": fault, **weight}


def _empty_rows(ids: Tensor | None, data: Tensor, text: str, dtype: torch.dtype) -> Tensor:
    check_operands(layout := Layout.parse(text), dtype, ids=ids)
    check_data(data, layout)
    rows = (layout.rows,) if ids is None else ids.shape
    return data.new_empty((*rows, layout.cols), dtype=dtype)


def _rows_cpu(ids: Tensor | None, data: Tensor, text: str, dtype: torch.dtype) -> Tensor:
    y, layout = _empty_rows(ids, data, text, dtype), Layout.parse(text)
    if dtype not in native.DTYPES:
        return y.copy_(_rows_cpu(ids, data, text, torch.float32))
    if ids is not None:
        check_ids(ids, layout.rows)
        ids = ids.long().contiguous()
    native.run("unpack_rows", **rows_arguments(y, ids, data.contiguous(), layout, None))
    return y


def _rows_gpu(ids: Tensor | None, data: Tensor, text: str, dtype: torch.dtype) -> Tensor:
    check_operands(layout := Layout.parse(text), dtype, ids=ids)
    check_data(data, layout)
    if dtype not in native.DTYPES:
        return _rows_gpu(ids, data, text, torch.float32).to(dtype)
    if ids is not None and gpu.may_wait(data.device):
        check_ids(ids, layout.rows)
    return gpu_products.rows(ids, data, layout, dtype, _rows_aten)


unpack = define(
    "unpack(Tensor data, str layout, ScalarType dtype) -> Tensor",
    aten=functools.partial(_rows_aten, None),
    cpu=functools.partial(_rows_cpu, None),
    gpu=functools.partial(_rows_gpu, None),
    fake=functools.partial(_empty_rows, None),
)
packed_embedding = define(
    "packed_embedding(Tensor ids, Tensor data, str layout, ScalarType dtype) -> Tensor",
    aten=_rows_aten,
    cpu=_rows_cpu,
    gpu=_rows_gpu,
    fake=_empty_rows,
)


def _check_linear(x: Tensor, data: Tensor, bias: Tensor | None, text: str) -> Layout:
    check_operands(layout := Layout.parse(text), x.dtype, x)
    check_data(data, layout)
    if bias is not None and (shape := bias.shape) != (layout.rows,):
        raise ValueError(
            f"a layer with {layout.rows} output features cannot take a bias of shape {(*shape,)}."
        )
    return layout


def _rounded(rows: Tensor, span: int) -> Tensor:
    """To int8, with a scale for each `span` columns. The gradient passes straight through."""
    fixed = torch.unflatten(rows.detach(), -1, (rows.shape[-1] // span, span))
    step = fixed.abs().amax(-1, keepdim=True).clamp(min=_SMALLEST_PEAK) / 127
    return rows + ((fixed / step).round() * step - fixed).flatten(-2)


def _linear_aten(x: Tensor, data: Tensor, bias: Tensor | None, layout: str) -> Tensor:
    parsed = _check_linear(x, data, bias, layout)
    codes, scales, channels = disassemble(parsed, data)
    wide = torch.promote_types(x.dtype, torch.float32)
    rows = torch.nn.functional.pad(x.to(wide), (0, parsed.padded_cols - parsed.cols))
    if channels is not None and parsed.ordered:
        rows = rows[..., channels]
    elif channels is not None:
        rows = DEFINITIONS[hadamard](rows * channels, parsed.block)
    if parsed.rounds_inputs:
        rows = _rounded(rows, STEP_COLS if parsed.is_grid else parsed.padded_cols)
    y = rows @ _stored_values(parsed, codes, scales, wide, in_product=True).T
    return (y if bias is None else y + bias).to(x.dtype)


def linear_arguments(
    x: Any,
    rows: Any,
    x_stride: Any,
    ys: Sequence[Any],
    datas: Sequence[Any],
    biases: Sequence[Any],
    layouts: Sequence[Layout],
    *,
    parameter_type: torch.dtype,
    norm: native.Arguments | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Any = None,
) -> native.Arguments:
    """Those of `layout.spec.kernel`, for tensors or a plan's views. Gated layers have one `y`."""
    weights: list[native.Arguments | None] = [None] * MOST_WEIGHTS
    for i, data in enumerate(datas):
        y = None if gated and i else ys[i]
        weights[i] = {"data": data, "rows": layouts[i].rows, "bias": biases[i], "y": y}
    return {
        "x": x,
        "rows": rows,
        "x_stride": x_stride,
        "x_type": x.dtype,
        "y_type": ys[0].dtype,
        "parameter_type": parameter_type,
        "shape": layouts[0].shape_argument,
        "weights": weights,
        "norm": norm,
        "activation": activation,
        "gated": gated,
        "residual": residual,
    }


def _linear_cpu(x: Tensor, data: Tensor, bias: Tensor | None, text: str) -> Tensor:
    layout, dtype = _check_linear(x, data, bias, text), x.dtype
    if dtype not in native.DTYPES:
        return _linear_cpu(x.float(), data, bias, text).to(dtype)
    if bias is not None:
        bias = (bias if bias.dtype in native.DTYPES else bias.float()).contiguous()
        dtype = bias.dtype
    x, data, rows = x.contiguous(), data.contiguous(), x.numel() // layout.cols
    y = x.new_empty(*x.shape[:-1], layout.rows)
    arguments = linear_arguments(
        x, rows, layout.cols, [y], [data], [bias], [layout], parameter_type=dtype
    )
    native.run(layout.spec.kernel, **arguments)
    return y


def _linear_gpu(x: Tensor, data: Tensor, bias: Tensor | None, text: str) -> Tensor:
    layout = _check_linear(x, data, bias, text)
    if x.dtype not in native.DTYPES:
        return _linear_gpu(x.float(), data, bias, text).to(x.dtype)
    bias = bias if bias is None or bias.dtype in native.DTYPES else bias.float()
    call = gpu_products.Layers(x, [data], [bias], [layout], x.dtype)
    return gpu_products.linears(call, _linear_aten)[0]


def _linear_fake(x: Tensor, data: Tensor, bias: Tensor | None, layout: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], _check_linear(x, data, bias, layout).rows))


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None, str], output: Tensor) -> None:
    _, data, _, ctx.layout = inputs
    # Not through save_for_backward, which refuses a weight that was packed in inference mode.
    ctx.data = data


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
    wants_x, _, wants_bias = ctx.needs_input_grad[:3]
    grad_x = grad @ unpack(ctx.data, ctx.layout, grad.dtype) if wants_x else None
    return grad_x, None, grad.reshape(-1, grad.shape[-1]).sum(0) if wants_bias else None, None


packed_linear = define(
    "packed_linear(Tensor x, Tensor data, Tensor? bias, str layout) -> Tensor",
    aten=_linear_aten,
    cpu=_linear_cpu,
    gpu=_linear_gpu,
    fake=_linear_fake,
    backward=(_remember, _linear_backward),
)
