"""FP8 and MXFP4."""

import dataclasses
import math

import torch
from torch import Tensor

from fxlathe.checkpoints.quantised.layers import (
    Layer,
    group_of,
    unpacked,
)
from fxlathe.checkpoints.safetensors_file import StoredTensor
from fxlathe.compression.lazy import LazyWeight, Stored
from fxlathe.formats.grids import Grid

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def _powers_of_two(exponents: Tensor) -> Tensor:
    return (exponents.view(torch.uint8).double() - 127).exp2()


def fp4_grid(nibbles: Tensor, exponents: Tensor) -> Grid:
    """The grid's levels are twice E2M1's."""
    return Grid("fp4", unpacked(nibbles, 4), (_powers_of_two(exponents) / 2).bfloat16(), 32)


def read_mxfp4(layer: Layer) -> dict[str, Tensor]:
    def stack(name: str) -> Tensor:
        blocks, scales = layer.take(f"{name}_blocks", f"{name}_scales")
        count, rows, groups = scales.shape
        if blocks.shape != (*scales.shape, 16):
            raise ValueError(f"its blocks are {blocks.shape}, and their scales {scales.shape}")
        flat = [
            dataclasses.replace(t, shape=(count * rows, t.nbytes // count // rows))
            for t in (blocks, scales)
        ]

        def read(start: int, stop: int) -> Grid:
            return fp4_grid(*(each.rows(start, stop).read() for each in flat))

        stored = Stored(count * rows, 32 * groups, read, "MXFP4", 4.25)
        return LazyWeight.of(stored, torch.float32, (count, rows)).mT

    names = [name.removesuffix("_blocks") for name in layer.tensors if name.endswith("_blocks")]
    return {name: stack(name) for name in names}


def _fp8_weight(layer: Layer, codes: StoredTensor, scales: StoredTensor) -> Tensor:
    """A matrix, or a stack of experts. A scale covers a block, a row or all of one matrix."""
    *stack, rows, cols = codes.shape
    count, stated = math.prod(stack), layer.settings.get("weight_block_size") or (rows, cols)
    factors = scales.read()
    factors = (_powers_of_two(factors) if factors.itemsize == 1 else factors).float()
    if factors.dim() < len(codes.shape) and factors.numel() > count:
        raise ValueError(f"its scales are {scales.shape}, for a weight of {codes.shape}")
    factors = factors.view(count, *(factors.shape[-2:] if factors.numel() > count else (1, 1)))
    high, wide = map(group_of, stated, (rows, cols), factors.shape[1:])
    flat = dataclasses.replace(codes, shape=(count * rows, cols))

    def read(start: int, stop: int) -> Tensor:
        at = torch.arange(start, stop)
        own = factors[at // rows, at % rows // high].repeat_interleave(wide, 1)[:, :cols]
        return flat.rows(start, stop).read().float().mul_(own)

    return LazyWeight.of(Stored(count * rows, cols, read, "FP8", 8), torch.float32, (*stack, rows))


def read_fp8(layer: Layer) -> dict[str, Tensor]:
    weights = {}
    for name in [name for name, each in layer.tensors.items() if each.dtype in FP8_TYPES]:
        scale = f"{name}_scale" if f"{name}_scale" in layer.tensors else f"{name}_scale_inv"
        weights[name] = _fp8_weight(layer, *layer.take(name, scale))
    return weights
