"""The fused ops behind `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, written out.

They become linear layers and `scaled_dot_product_attention`, which other passes can then find.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxlathe.kernels.torch_private import schema_of

aten = torch.ops.aten

_ATTENTION = aten._native_multi_head_attention.default
_ENCODER_LAYER = aten._transformer_encoder_layer_fwd.default
_KEY_PADDING = 1


def _by_name(op: Any, args: tuple[Any, ...]) -> SimpleNamespace:
    defaults = {formal.name: formal.default_value for formal in schema_of(op).arguments}
    return SimpleNamespace(**defaults | dict(zip(defaults, args, strict=False)))


def _attend(op: SimpleNamespace, heads: int, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The result and the weights, which are dead code unless something reads them."""
    thirds = [(index * op.embed_dim, (index + 1) * op.embed_dim) for index in range(3)]
    if inputs[0] is inputs[1] is inputs[2]:
        joined = F.linear(inputs[0], op.qkv_weight, op.qkv_bias)
        parts = [aten.slice.Tensor(joined, -1, *third) for third in thirds]
    else:
        parts = [
            F.linear(x, op.qkv_weight[start:end], op.qkv_bias[start:end])
            for x, (start, end) in zip(inputs, thirds, strict=True)
        ]
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    # These ops hide a key wherever the mask is not zero, whatever its type.
    shown = None if op.mask is None else op.mask.logical_not()
    if shown is not None and op.mask_type == _KEY_PADDING:
        shown = shown.unsqueeze(-2).unsqueeze(-2)
    context = F.scaled_dot_product_attention(q, k, v, shown).transpose(1, 2).flatten(2)
    scores = (q * (op.embed_dim // heads) ** -0.5) @ k.transpose(2, 3)
    weights = (scores if shown is None else scores.where(shown, -torch.inf)).softmax(-1)
    return F.linear(context, op.proj_weight, op.proj_bias), weights


def _multi_head_attention(*args: Any) -> tuple[Tensor, Tensor | None]:
    op = _by_name(_ATTENTION, args)
    result, weights = _attend(op, op.num_head, op.query, op.key, op.value)
    weights = weights.mean(1) if op.average_attn_weights else weights
    return result, weights if op.need_weights else None


def _encoder_layer(*args: Any) -> Any:
    op = _by_name(_ENCODER_LAYER, args)
    activation = F.gelu if op.use_gelu else F.relu

    def feed_forward(x: Tensor) -> Tensor:
        hidden = activation(F.linear(x, op.ffn_weight_1, op.ffn_bias_1))
        return F.linear(hidden, op.ffn_weight_2, op.ffn_bias_2)

    def residual(x: Tensor, block: Any, weight: Tensor, bias: Tensor) -> Any:
        norm = [op.embed_dim], weight, bias, op.eps
        if op.norm_first:
            return x + block(aten.layer_norm(x, *norm))
        return aten.layer_norm(x + block(x), *norm)

    def attention(x: Tensor) -> Tensor:
        return _attend(op, op.num_heads, x, x, x)[0]

    x = residual(op.src, attention, op.norm_weight_1, op.norm_bias_1)
    return residual(x, feed_forward, op.norm_weight_2, op.norm_bias_2)


COMPOSITES = {_ATTENTION: _multi_head_attention, _ENCODER_LAYER: _encoder_layer}
