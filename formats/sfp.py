"""SFP, gemma.cpp's 8-bit float: a sign, then magnitudes from 1.25 * 2^-23 to 1.875, or zero."""

import math

import numpy as np
import torch
from torch import Tensor

from fxlathe.kernels import native

LARGEST = 1.875
LIMIT = 1.9375
"""Magnitudes under this round to a code. gemma.cpp turns larger ones into zero, or aborts."""


def values_of(codes: Tensor) -> Tensor:
    """`decode` by arithmetic alone, which can be traced."""
    magnitude = (codes & 0x7F).int()
    bits = (0x340 + magnitude + magnitude.clamp(max=64)) << 20
    values = torch.where(magnitude > 0, bits, 0).view(torch.float32)
    return torch.where(codes > 0x7F, -values, values)


def encode(x: Tensor) -> Tensor:
    """One uint8 code for each value, the same as gemma.cpp's. No scale is applied.

    Raises ValueError if a magnitude is 1.9375 or more, or is not a number.
    """
    values = plain_values(x)
    codes = torch.empty(values.shape, dtype=torch.uint8, device="cpu")
    flag = torch.zeros(1, dtype=torch.int32, device="cpu")
    count, dtype = values.numel(), values.dtype
    native.run("sfp_encode", x=values, codes=codes, out_of_range=flag, count=count, type=dtype)
    if flag.item():
        raise out_of_range_error(values)
    return codes.to(x.device)


def decode(codes: Tensor) -> Tensor:
    """The f32 value of each uint8 code. All of them are exact in bf16 too."""
    check_bytes(codes, "SFP")
    table = values_of(torch.arange(256, device=codes.device))
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def check_bytes(x: Tensor, codec: str) -> None:
    if not isinstance(x, Tensor) or x.dtype != torch.uint8:
        raise TypeError(f"{codec} decodes a uint8 tensor, not {getattr(x, 'dtype', type(x))}.")


def plain_values(x: Tensor) -> Tensor:
    """`x` as contiguous f32 or bf16 on the CPU, where a kernel can read it."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        kind = getattr(x, "dtype", type(x))
        raise TypeError(f"only a floating-point tensor can be encoded, not {kind}.")
    dtype = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32
    values = x.detach().resolve_neg().to("cpu", dtype).contiguous()
    # A subclass, such as a compressed layer's weight, may have no memory of its own. A fake tensor
    # copies nothing, and the NaNs that stay are refused.
    if type(values) is not Tensor:
        return torch.full(values.shape, torch.nan, dtype=dtype, device="cpu").copy_(values)
    return values


def out_of_range_error(values: Tensor) -> ValueError:
    """Names the first of `values` that has no code."""
    flat = values.flatten()
    first = flat[~(flat.abs() < LIMIT)][0].item()
    return ValueError(f"the value {first:g} is outside SFP's range of -{LARGEST} to {LARGEST}.")


def scale_for(x: Tensor) -> float:
    """gemma.cpp's scale for a tensor: 1 if it is in range, else what brings it to the limit."""
    largest = float(torch.stack(x.detach().aminmax()).abs().max()) if x.numel() else 0.0
    if not math.isfinite(largest):
        raise ValueError("it holds NaN or infinity, which no scale brings into range.")
    return float(np.float32(largest) / np.float32(LARGEST)) if largest > LARGEST else 1.0


def scaled(x: Tensor, scale: float, *, clamp: bool = True) -> Tensor:
    """x / scale as gemma.cpp computes it: in f32, by multiplying with the rounded reciprocal.

    The product can land just over the limit. gemma.cpp clamps it since 2025, and did not in 2024.
    """
    if scale == 1:
        return x
    product = x.float() * float(np.float32(1) / np.float32(scale))
    return product.clamp_(-LARGEST, LARGEST) if clamp else product
