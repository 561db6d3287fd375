"""The ops that read a packed weight: `packed_linear`, `packed_embedding` and `unpack`."""

import functools
from typing import Any

import torch
from torch import Tensor

from fxlathe.formats.layout import Layout
from fxlathe.formats.panels import Parts, check_data, disassemble
from fxlathe.formats.table import FORMATS
from fxlathe.kernels import native
from fxlathe.kernels.hadamard import hadamard
from fxlathe.kernels.library import DEFINITIONS, define

_SMALLEST_PEAK = 2.0**-100  # Keeps the reciprocal of a row's largest activation finite.


def _stored_values(layout: Layout, parts: Parts, dtype: torch.dtype) -> Tensor:
    """The rows that `parts` holds, still rotated and padded."""
    codes, scales, _ = parts
    if not layout.is_integer:
        return layout.spec.decode(codes).to(dtype) * scales
    levels = torch.tensor(layout.spec.levels, dtype=dtype, device=codes.device)[codes.int()]
    groups: Tensor = levels.unflatten(-1, (layout.groups, -1))
    return (groups * scales.to(dtype)[..., None]).flatten(-2)


def _dense_rows(layout: Layout, parts: Parts, dtype: torch.dtype) -> Tensor:
    values = _stored_values(layout, parts, torch.promote_types(dtype, torch.float32))
    if parts.channels is not None:
        values = DEFINITIONS[hadamard](values, layout.block) * parts.channels
    return values[..., : layout.cols].to(dtype).contiguous()


def shape_arguments(layout: Layout) -> tuple[int, int, int, int]:
    """A layout as the `Shape` of formats.h."""
    return list(FORMATS).index(layout.format), layout.cols, layout.group, layout.block


def rows_kernel_name(layout: Layout) -> str:
    return "nuq_rows" if layout.format == "nuq" else "unpack_rows"


def _native_rows(ids: Tensor | None, data: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    shape = (layout.rows,) if ids is None else ids.shape
    written = dtype if dtype in native.DTYPES else torch.float32
    y = data.new_empty((*shape, layout.cols), dtype=written)
    rows = (ids, y.numel() // layout.cols, y, native.DTYPES[written])
    native.run(
        rows_kernel_name(layout), *rows, data.contiguous(), layout.rows, *shape_arguments(layout)
    )
    return y.to(dtype)


def _check_weight(data: Tensor, text: str, dtype: torch.dtype) -> Layout:
    layout = Layout.parse(text)
    check_data(data, layout)
    if not dtype.is_floating_point:
        raise TypeError(f"a packed weight computes in a floating-point type, not in {dtype}.")
    return layout


def _unpack_aten(data: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    parsed = _check_weight(data, layout, dtype)
    return _dense_rows(parsed, disassemble(parsed, data), dtype)


def _unpack_cpu(data: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    return _native_rows(None, data, _check_weight(data, layout, dtype), dtype)


def _unpack_fake(data: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    parsed = _check_weight(data, layout, dtype)
    return data.new_empty((parsed.rows, parsed.cols), dtype=dtype)


unpack = define(
    "unpack(Tensor data, str layout, ScalarType dtype) -> Tensor",
    aten=_unpack_aten,
    cpu=_unpack_cpu,
    fake=_unpack_fake,
)


def _check_embedding(ids: Tensor, data: Tensor, layout: str, dtype: torch.dtype) -> Layout:
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"an embedding takes int32 or int64 indices, not {ids.dtype}.")
    return _check_weight(data, layout, dtype)


def check_ids(ids: Tensor, rows: int) -> None:
    for extreme in map(int, ids.aminmax() if ids.numel() else ()):
        if not 0 <= extreme < rows:
            raise IndexError(f"index {extreme} is out of range for an embedding of {rows} rows.")


def _embedding_aten(ids: Tensor, data: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    parsed = _check_embedding(ids, data, layout, dtype)
    codes, scales, channels = disassemble(parsed, data)
    if parsed.is_integer:
        scales = torch.embedding(scales, ids)
    return _dense_rows(parsed, Parts(torch.embedding(codes, ids), scales, channels), dtype)


def _embedding_cpu(ids: Tensor, data: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    parsed = _check_embedding(ids, data, layout, dtype)
    check_ids(ids, parsed.rows)
    return _native_rows(ids.long().contiguous(), data, parsed, dtype)


def _embedding_fake(ids: Tensor, data: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    parsed = _check_embedding(ids, data, layout, dtype)
    return data.new_empty((*ids.shape, parsed.cols), dtype=dtype)


packed_embedding = define(
    "packed_embedding(Tensor ids, Tensor data, str layout, ScalarType dtype) -> Tensor",
    aten=_embedding_aten,
    cpu=_embedding_cpu,
    fake=_embedding_fake,
)


def _check_linear(x: Tensor, data: Tensor, bias: Tensor | None, layout: str) -> Layout:
    parsed = _check_weight(data, layout, x.dtype)
    if x.dim() == 0 or x.shape[-1] != parsed.cols:
        raise ValueError(
            f"a linear layer with {parsed.cols} input features cannot take an input of shape "
            f"{tuple(x.shape)}."
        )
    if bias is not None and bias.shape != (parsed.rows,):
        raise ValueError(
            f"a linear layer with {parsed.rows} output features cannot take a bias of shape "
            f"{tuple(bias.shape)}."
        )
    return parsed


def _linear_aten(x: Tensor, data: Tensor, bias: Tensor | None, layout: str) -> Tensor:
    parsed = _check_linear(x, data, bias, layout)
    parts = disassemble(parsed, data)
    wide = torch.promote_types(x.dtype, torch.float32)
    rows = torch.nn.functional.pad(x.to(wide), (0, parsed.padded_cols - parsed.cols))
    if parts.channels is not None:
        rows = DEFINITIONS[hadamard](rows * parts.channels, parsed.block)
        fixed = rows.detach()
        step = fixed.abs().amax(-1, keepdim=True).clamp(min=_SMALLEST_PEAK) / 127
        # Rounds to int8, and lets the gradient pass straight through.
        rows = rows + ((fixed / step).round() * step - fixed)
    y = rows @ _stored_values(parsed, parts, wide).T
    return (y if bias is None else y + bias).to(x.dtype)


def kernel_name(layout: Layout) -> str:
    return layout.spec.kernel


# The rest of `LinearArgs` in product.h, for a lone linear layer: two more weights, the norm, the
# activation, the gate and the residual.
_NOTHING_FUSED = (*(None, 0, None, None) * 2, 0, None, None, 0.0, 0, 0, None)


@functools.lru_cache(maxsize=4096)
def _kernel_and_shape(text: str) -> tuple[str, tuple[int, ...]]:
    layout = Layout.parse(text)
    return kernel_name(layout), shape_arguments(layout)


def _linear_cpu(x: Tensor, data: Tensor, bias: Tensor | None, layout: str) -> Tensor:
    dtype = native.DTYPES.get(x.dtype)
    parsed = _check_linear(x, data, bias, layout)
    if dtype is None:
        return _linear_cpu(x.float(), data, bias, layout).to(x.dtype)
    bias_type = dtype if bias is None else native.DTYPES.get(bias.dtype)
    if bias is not None:
        bias = (bias.float() if bias_type is None else bias).contiguous()
    y = x.new_empty((*x.shape[:-1], parsed.rows))
    kernel, shape = _kernel_and_shape(layout)
    native.run(
        kernel,
        *(x.contiguous(), x.numel() // parsed.cols, parsed.cols, dtype, dtype, bias_type or 0),
        *(*shape, data.contiguous(), parsed.rows, bias, y, *_NOTHING_FUSED),
    )
    return y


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
    fake=_linear_fake,
    backward=_linear_backward,
    setup_context=_remember,
)
