"""Norms, activations and the Hadamard transform on a GPU, with the definitions of the first two."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxlathe.kernels import gpu

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def normed(x: Tensor, kind: str | None, weight: Any, bias: Any, epsilon: float) -> Tensor:
    """In at least float32."""
    if kind is None:
        return widened(x)
    x = widened(x) - widened(x).mean(-1, keepdim=True) if kind == "layer" else widened(x)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    if weight is not None:
        x = x * (widened(weight) + (kind == "rms_one_plus_weight"))
    return x if bias is None else x + bias


def norm(x: Tensor, kind: str, weight: Any, bias: Any, eps: float, dtype: torch.dtype) -> Tensor:
    operands, width = [*map(gpu.dense, (x, weight, bias))], x.shape[-1]

    def run(x: Tensor, weight: Any, bias: Any) -> Tensor:
        y, span = x.new_empty(x.shape, dtype=dtype), gpu.span_for(width)
        arguments = x, weight, bias, eps, y, kind, width, span
        grid = (x.numel() // width,)
        gpu.launch("rows.norm", x.device, grid, *arguments, num_warps=gpu.warps_for(span))
        return y

    def trial(random: torch.Generator) -> Any:
        x, *rest = (gpu.made_up(each, random, (3, width)) for each in (rows, *operands[1:]))
        weight, bias = gpu.on_host(rest)
        return [run(x, *rest)], [normed(gpu.on_host(x), kind, weight, bias, eps)], 1e-5

    if x.numel():
        rows = operands[0].view(-1, width)
        if gpu.passes("norm", x.device, (kind, width, dtype, gpu.form_of(operands)), trial):
            return run(*operands)
    return normed(x, kind, weight, bias, eps).to(dtype).contiguous()


def rotate_blocks(x: Tensor, block: int, definition: Callable[[Tensor, int], Tensor]) -> Tensor:
    """The Hadamard transform of whole blocks."""
    span = max(block, 1024)

    def run(x: Tensor) -> Tensor:
        y, grid = torch.empty_like(x), (-(-x.numel() // span),)
        arguments = x, y, x.numel(), block, span
        gpu.launch("rows.hadamard", x.device, grid, *arguments, num_warps=gpu.warps_for(span))
        return y

    def trial(random: torch.Generator) -> Any:
        count = min(x.numel(), span + block * gpu.ALIGNMENT + x.numel() % gpu.ALIGNMENT)
        some = gpu.made_up_dense(x, random, count)
        return [run(some)], [definition(gpu.on_host(some), block)], 1e-5

    variant = block, x.dtype, gpu.form_of(x.numel())
    if x.numel() and span <= gpu.LONGEST_SPAN and gpu.passes("hadamard", x.device, variant, trial):
        return run(gpu.dense(x))
    return definition(widened(x), block).to(x.dtype)
