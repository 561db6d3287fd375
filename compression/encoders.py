"""Keeps a compressed `nn.TransformerEncoder` to the results of torch's fused inference path.

A packed weight turns that path off, and it differs from the plain one in two ways. It hides a key
wherever a float mask is not zero, in place of adding the mask. And it skips the padding at the end
of each row, which comes out as zeros.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.kernels.torch_private import hooks_of


def skipped_padding(padding: Any) -> Any:
    """[batch, length, 1]: where `padding` is set, unless some row has a token after its padding."""
    padding = padding != 0
    return (padding & (padding[:, :-1] <= padding[:, 1:]).all()).unsqueeze(-1)


def _is_inference(layer: Any, x: Tensor) -> bool:
    if (
        layer.training
        or torch.is_autocast_enabled()
        or not torch.backends.mha.get_fastpath_enabled()
    ):
        return False
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *layer.parameters()))
    return x.dim() == 3 and not trains


def _is_fused(layer: Any, x: Tensor) -> bool:
    """The conditions of `nn.TransformerEncoderLayer.forward`."""
    attention = layer.self_attn
    return bool(
        _is_inference(layer, x)
        and attention.batch_first
        and attention.in_proj_bias is not None
        and attention.num_heads % 2 == 0
        and layer.activation_relu_or_gelu
        and layer.norm1.eps == layer.norm2.eps
        and not any(map(hooks_of, layer.modules()))
    )


class EncoderLayer(nn.TransformerEncoderLayer):
    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        masks = [src_mask, src_key_padding_mask]
        if _is_fused(self, src):
            masks, is_causal = [None if mask is None else mask != 0 for mask in masks], False
        return super().forward(src, masks[0], masks[1], is_causal)


class Encoder(nn.TransformerEncoder):
    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        y = super().forward(src, mask, src_key_padding_mask, is_causal)
        nests = mask is None and self.use_nested_tensor and _is_inference(self.layers[0], src)
        if src_key_padding_mask is None or not nests:
            return y
        blank = y.new_zeros(y.shape[-1])
        blank = blank if self.norm is None else self.norm.forward(blank.expand_as(y))
        return torch.where(skipped_padding(src_key_padding_mask), blank, y)
