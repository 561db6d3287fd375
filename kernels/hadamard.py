"""`fxlathe::hadamard`: an orthogonal, block-diagonal Walsh-Hadamard transform of the last axis.

Whole blocks are transformed from column 0. Where the block does not divide the width, one more
block then covers the last columns, so that any width is mixed. It overlaps its neighbour and is
always signed: without signs it would gather again what the first step spread.
"""

import functools
import hashlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxlathe.kernels import gpu, native
from fxlathe.kernels.gpu_rows import rotate_blocks
from fxlathe.kernels.library import define

_SMALLEST_DIVIDING_BLOCK = 32
_LARGEST_FACTOR = 64


def block_for(width: int, largest: int | None = None) -> int:
    """The block that mixes `width` columns well: one that divides it, unless that is tiny."""
    block = width & -width
    if block < _SMALLEST_DIVIDING_BLOCK:
        block = 1 << max(width.bit_length() - 1, 0)
    return block if largest is None else min(block, largest)


def group_block(width: int, group_size: int | None, owner: str = "the input") -> int:
    """The block for a user's `group_size`, which must be a power of two that divides `width`."""
    if group_size is None:
        return block_for(int(width))
    if type(group_size) is not int or group_size < 1 or group_size & (group_size - 1):
        raise ValueError(f"group_size must be a power of two, not {group_size!r}.")
    if width % group_size:
        raise ValueError(
            f"group_size={group_size} does not divide the {width} features of {owner}. The largest "
            f"power of two that does is {width & -width}."
        )
    return group_size


def sign_list(count: int) -> list[float]:
    """Fixed pseudo-random signs. Every block has the same, so a cut between blocks is harmless."""
    return [1.0 - 2 * (byte & 1) for byte in hashlib.shake_128(b"fxlathe").digest(count)]


@functools.cache
def _signs(count: int) -> Tensor:
    return torch.tensor(sign_list(count), dtype=torch.float32, device="cpu")


@functools.cache
def _signs_on(device: torch.device, count: int) -> Tensor:
    return gpu.constant(tuple(sign_list(count)), torch.float32, device)


def _check(x: Tensor, block: int) -> None:
    if not x.is_floating_point() or x.dim() == 0:
        raise TypeError(
            "the Hadamard transform takes a floating-point tensor with at least one dimension, "
            f"not {x.dtype} of shape {tuple(x.shape)}."
        )
    if block < 1 or block & (block - 1) or block > max(x.shape[-1], 1):
        raise ValueError(
            f"a Hadamard block must be a power of two of at most the width, {x.shape[-1]}, "
            f"not {block}."
        )


@functools.cache
def _sylvester(size: int) -> list[list[float]]:
    value = 1 / math.sqrt(size)
    return [[(-1) ** (i & j).bit_count() * value for j in range(size)] for i in range(size)]


def _constant(values: list[Any], like: Tensor) -> Tensor:
    # Tracing sees a constant only if it is made on the CPU.
    constant = torch.tensor(values, dtype=like.dtype, device="cpu")
    return constant if like.device.type == "cpu" else constant.to(like.device)


def _kronecker(x: Tensor, block: int) -> Tensor:
    """H(ab) is H(a) x H(b), so a few small products stand for many steps of butterflies."""
    width, done = x.shape[-1], min(block, _LARGEST_FACTOR)
    x = (x.unflatten(-1, (width // done, done)) @ _constant(_sylvester(done), x)).flatten(-2)
    while done < block:
        size = min(block // done, _LARGEST_FACTOR)
        tiles = x.unflatten(-1, (width // (size * done), size, done))
        x = (_constant(_sylvester(size), x) @ tiles).flatten(-3)
        done *= size
    return x


def _steps(width: int, block: int, signed: bool, inverse: bool) -> list[tuple[int, int, bool]]:
    """The first column, the end, and whether it is signed, for each step in order."""
    steps = [(0, width - width % block, signed)]
    if width % block:
        steps.append((width - block, width, True))
    return steps[::-1] if inverse else steps


def _by_steps(
    x: Tensor,
    block: int,
    signed: bool,
    inverse: bool,
    rotate: Callable[[Tensor, int], Tensor],
    signs_for: Callable[[Tensor], Tensor],
) -> Tensor:
    _check(x, block)
    y, width = x.to(torch.promote_types(x.dtype, torch.float32)), x.shape[-1]
    for start, end, with_signs in _steps(width, block, signed, inverse):
        part = y[..., start:end] if width % block else y
        if with_signs:
            signs = signs_for(part)
            part = rotate(part, block) * signs if inverse else rotate(part * signs, block)
        else:
            part = rotate(part, block)
        y = torch.cat((y[..., :start], part, y[..., end:]), -1) if width % block else part
    return y.to(x.dtype).contiguous()


def _aten(x: Tensor, block: int, signed: bool = False, inverse: bool = False) -> Tensor:
    def signs_for(part: Tensor) -> Tensor:
        return _constant(sign_list(block) * (part.shape[-1] // block), part)

    return _by_steps(x, block, signed, inverse, _kronecker, signs_for)


def _gpu(x: Tensor, block: int, signed: bool = False, inverse: bool = False) -> Tensor:
    def signs_for(part: Tensor) -> Tensor:
        return _signs_on(x.device, block).repeat(part.shape[-1] // block)

    if x.dtype not in native.DTYPES:
        return _aten(x, block, signed, inverse)
    rotate = functools.partial(rotate_blocks, definition=_kronecker)
    return _by_steps(x, block, signed, inverse, rotate, signs_for)


def _cpu(x: Tensor, block: int, signed: bool = False, inverse: bool = False) -> Tensor:
    if x.dtype not in native.DTYPES or x.numel() == 0:
        return _aten(x, block, signed, inverse)
    _check(x, block)
    width = x.shape[-1]
    steps = _steps(width, block, signed, inverse)
    if len(steps) == 1:
        source = x.contiguous()
        y = torch.empty_like(source, memory_format=torch.contiguous_format)
    else:
        source = y = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    for start, end, with_signs in steps:
        signs = _signs(block) if with_signs else None
        native.run(
            "hadamard",
            x=source[..., start:] if start else source,
            y=y[..., start:] if start else y,
            before=None if inverse else signs,
            after=signs if inverse else None,
            rows=x.numel() // width,
            width=end - start,
            block=block,
            x_stride=width,
            y_stride=width,
            type=y.dtype,
        )
    return y if source is not y else y.to(x.dtype)


def _fake(x: Tensor, block: int, signed: bool = False, inverse: bool = False) -> Tensor:
    _check(x, block)
    return x.new_empty(x.shape)


def _remember(ctx: Any, inputs: tuple[Tensor, int, bool, bool], output: Tensor) -> None:
    _, ctx.block, ctx.signed, ctx.inverse = inputs


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    return hadamard(grad, ctx.block, ctx.signed, not ctx.inverse), None, None, None


hadamard = define(
    "hadamard(Tensor x, int block, bool signed=False, bool inverse=False) -> Tensor",
    aten=_aten,
    cpu=_cpu,
    gpu=_gpu,
    fake=_fake,
    backward=(_remember, _backward),
)
