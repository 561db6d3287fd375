"""Matrix products at the precision that calibration needs, which is little."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxlathe.compression.lazy import rows_of
from fxlathe.kernels.attention import attention
from fxlathe.kernels.machine import quick_dtype
from fxlathe.kernels.torch_private import tree_map_only


def quick(tensor: Tensor) -> Tensor:
    """In the type for products on its device. Not every GPU has bfloat16."""
    return tensor.to(quick_dtype() if tensor.is_cpu else torch.float32)


def quick_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Reads and widens the weight a band at a time."""
    rows = quick(x.reshape(-1, x.shape[-1]))
    y = torch.cat([(rows @ quick(band).T).to(x.dtype) for band in rows_of(weight)], 1)
    y = y.reshape(*x.shape[:-1], len(weight))
    return y if bias is None else y.add_(bias)


def quick_input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """`grad @ weight`, likewise."""
    rows, start = grad.reshape(-1, grad.shape[-1]), 0
    total = rows.new_zeros(len(rows), weight.shape[1], dtype=torch.float32)
    for band in rows_of(weight):
        total += quick(rows[:, start : (start := start + len(band))]) @ quick(band)
    return total.to(grad.dtype).reshape(*grad.shape[:-1], weight.shape[1])


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if not query.is_cpu:
        return None
    if dropout_p or not query.dim() == key.dim() == 4 or key.shape[:3] != value.shape[:3]:
        return None
    if len(query) != len(key) or (query.shape[1] != key.shape[1] and not enable_gqa):
        return None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    y: Tensor = attention(query, key, value, scale, attn_mask, None, 0 if is_causal else None)
    return y


class QuickAttention(TorchFunctionMode):
    """Runs attention on our kernel. In bfloat16, torch's can be tens of times slower."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            y = _attention(*args, **(kwargs or {}))
            # torch lays its result out as the query is, and a model may rely on that.
            if y is not None:
                return y.contiguous() if args and args[0].is_contiguous() else y
        return func(*args, **(kwargs or {}))


class WideAttention(TorchFunctionMode):
    """For a pass with gradients, which our kernel has not: runs torch's in float32 on a CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        if func is F.scaled_dot_product_attention and args and _is_narrow(args[0]):
            wide, named = tree_map_only(Tensor, lambda x: x.float() if _is_narrow(x) else x, given)
            return func(*wide, **named).to(args[0].dtype)
        return func(*args, **given[1])


def _is_narrow(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in (torch.bfloat16, torch.float16)
