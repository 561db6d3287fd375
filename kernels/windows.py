"""The op `windows`, which lays out what a convolution reads as the rows of a linear layer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxlathe.kernels import native
from fxlathe.kernels.library import define

Sizes = Sequence[int]
_AXES = 3
_FARTHEST = 2**31  # Keeps the kernel's offsets from overflowing.
_UNUSED_AXIS = {"size": 1, "places": 1, "taps": 1, "step": 1, "dilation": 1}


def _shape(x: Tensor, taps: Sizes, steps: Sizes, dilation: Sizes, padding: Sizes) -> list[Any]:
    axes, positive = x.dim() - 2, (*taps, *steps, *dilation)
    if not (1 <= axes <= _AXES and len(taps) == len(steps) == len(dilation) == len(padding) / 2):
        raise ValueError(f"windows of {list(taps)} need as many steps, and two paddings each.")
    if len(taps) != axes or min(positive) < 1 or min(padding) < 0:
        raise ValueError(f"windows of {list(taps)} do not fit an input of shape {(*x.shape,)}.")
    if max(*positive, *padding) >= _FARTHEST:
        raise ValueError(f"the sizes of a window must be less than {_FARTHEST}.")
    places = []
    for d, size in enumerate(x.shape[2:]):
        room = size + padding[d] + padding[axes + d] - dilation[d] * (taps[d] - 1)
        if room < 1:
            raise RuntimeError(
                f"a convolution's kernel of {list(taps)} is larger than its padded input, "
                f"of shape {(*x.shape,)}."
            )
        places.append((room - 1) // steps[d] + 1)
    return [x.shape[0], *places, x.shape[1] * math.prod(taps)]


def _aten(x: Tensor, taps: Sizes, steps: Sizes, dilation: Sizes, padding: Sizes) -> Tensor:
    _shape(x, taps, steps, dilation, padding)
    axes = len(taps)
    x = F.pad(x, [padding[side + d] for d in reversed(range(axes)) for side in (0, axes)])
    for d in range(axes):
        x = x.unfold(2 + d, dilation[d] * (taps[d] - 1) + 1, steps[d])[..., :: dilation[d]]
    return x.movedim(1, 1 + axes).clone(memory_format=torch.contiguous_format).flatten(1 + axes)


def windows_arguments(
    y: Any, x: Any, taps: Sizes, steps: Sizes, dilation: Sizes, padding: Sizes
) -> native.Arguments:
    """Those of the kernel, for tensors or a plan's views. `y` is contiguous."""
    names, strides = (*_UNUSED_AXIS, "x_stride", "padding"), x.stride()
    given = zip(x.shape[2:], y.shape[1:], taps, steps, dilation, strides[2:], padding, strict=False)
    axes = [dict(zip(names, axis, strict=True)) for axis in given]
    return {
        "x": x,
        "y": y,
        "type": x.dtype,
        "batch": x.shape[0],
        "batch_stride": strides[0],
        "channels": x.shape[1],
        "channel_stride": strides[1],
        "axes": [_UNUSED_AXIS | {"x_stride": 0, "padding": 0}] * (_AXES - len(axes)) + axes,
    }


def _fake(x: Tensor, *geometry: Sizes) -> Tensor:
    return x.new_empty(_shape(x, *geometry))


def _cpu(x: Tensor, *geometry: Sizes) -> Tensor:
    if x.dtype not in native.DTYPES or x.numel() == 0:
        return _aten(x, *geometry)
    native.run("windows", **windows_arguments(y := _fake(x, *geometry), x, *geometry))
    return y


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape, ctx.geometry = inputs[0].shape, inputs[1:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Adds each gradient where its element came from. Padding came from 0."""
    batch, *sample = ctx.shape
    count = math.prod(sample)
    numbers = torch.arange(1, count + 1, device=grad.device).view(1, *sample)
    sources = _aten(numbers, *ctx.geometry).flatten()
    sums = grad.new_zeros(batch, count + 1).index_add(1, sources, grad.flatten(1))
    return sums[:, 1:].reshape(ctx.shape), None, None, None, None


# `[batch, channels, *sizes]` gives `[batch, *places, channels * taps]`. `padding` has the zeros
# before each axis, and then those after each.
windows = define(
    "windows(Tensor x, int[] taps, int[] steps, int[] dilation, int[] padding) -> Tensor",
    aten=_aten,
    cpu=_cpu,
    fake=_fake,
    backward=(_remember, _backward),
)
