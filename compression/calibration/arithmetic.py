"""Matrix products at the precision that calibration needs, which is little."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxlathe.kernels.attention import attention
from fxlathe.kernels.machine import quick_dtype


def quick_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = (x.reshape(-1, x.shape[-1]).to(quick_dtype()) @ weight.T.to(quick_dtype())).to(x.dtype)
    y = y.reshape(*x.shape[:-1], len(weight))
    return y if bias is None else y.add_(bias)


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
