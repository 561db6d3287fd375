"""Where each of gemma.cpp's tensors lies in a Hugging Face state dict."""

from typing import NamedTuple

import torch
from torch import Tensor

from fxlathe.checkpoints.gemma_cpp._models import Model, Slot

_GEMMA = {
    "c_embedding": ["embed_tokens.weight"],
    "c_final_norm": ["norm.weight"],
    "att_ein": ["self_attn.o_proj.weight"],
    "qkv_ein": [f"self_attn.{part}_proj.weight" for part in "qkv"],
    "gating_ein": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "linear_w": ["mlp.down_proj.weight"],
    "pre_att_ns": ["input_layernorm.weight"],
    "pre_ff_ns": ["post_attention_layernorm.weight"],
}
_GEMMA2 = _GEMMA | {
    "pre_ff_ns": ["pre_feedforward_layernorm.weight"],
    "post_att_ns": ["post_attention_layernorm.weight"],
    "post_ff_ns": ["post_feedforward_layernorm.weight"],
}
_GATES = ("temporal_block.rg_lru.input_gate", "temporal_block.rg_lru.recurrent_gate")
_GRIFFIN = {
    "c_embedding": ["embed_tokens.weight"],
    "c_final_norm": ["final_norm.weight"],
    "pre_att_ns": ["temporal_pre_norm.weight"],
    "pre_ff_ns": ["channel_pre_norm.weight"],
    "att_ein": ["temporal_block.o_proj.weight"],
    "attn_ob": ["temporal_block.o_proj.bias"],
    "qkv_ein": [f"temporal_block.{part}_proj.weight" for part in "qkv"],
    **{
        f"gr_lin_{part}_{kind[0]}": [f"temporal_block.linear_{part}.{kind}"]
        for part in ("x", "y", "out")
        for kind in ("weight", "bias")
    },
    "gr_conv_w": ["temporal_block.conv_1d.weight"],
    "gr_conv_b": ["temporal_block.conv_1d.bias"],
    "gr_gate_w": [f"{gate}_weight" for gate in _GATES],
    "gr_gate_b": [f"{gate}_bias" for gate in _GATES],
    "gr_a": ["temporal_block.rg_lru.recurrent_param"],
    "gating_ein": ["mlp_block.gate_proj.weight", "mlp_block.up_proj.weight"],
    "ffw_gat_b": ["mlp_block.gate_proj.bias", "mlp_block.up_proj.bias"],
    "linear_w": ["mlp_block.down_proj.weight"],
    "ffw_out_b": ["mlp_block.down_proj.bias"],
}
_NAMES = {"gemma": _GEMMA, "gemma2": _GEMMA2, "griffin": _GRIFFIN}

REARRANGED = ("att_ein", "gr_conv_w", "gr_gate_w", "gr_a")
"""The tensors that `to_gemma_cpp` changes. The others are runs of the same values."""


class Run(NamedTuple):
    """A range of one flattened Hugging Face tensor, after `to_gemma_cpp`."""

    name: str
    start: int
    stop: int


def hf_shapes(model: Model, slot: Slot) -> dict[str, tuple[int, ...]]:
    """The Hugging Face tensors that make up a slot."""
    prefix = "model." if slot.layer is None else f"model.layers.{slot.layer}."
    names = [prefix + name for name in _NAMES[model.family][slot.base]]
    d, h, q = model.width, model.heads, model.head_size
    special: dict[str, list[tuple[int, ...]]] = {
        "qkv_ein": [(h * q, d), *[(model.kv_heads * q, d)] * 2],
        "att_ein": [(d, h * q)],
        "gr_conv_w": [(d, 1, 4)],
        "gr_gate_b": [(h, d // h)] * 2,
    }
    usual = [slot.shape] if len(names) == 1 else [slot.shape[1:]] * 2
    return dict(zip(names, special.get(slot.base, usual), strict=True))


def runs(model: Model, slot: Slot, *, has_toc: bool) -> list[Run]:
    """What a slot's values are, in order."""
    names = list(hf_shapes(model, slot))
    if slot.base != "qkv_ein":
        return [Run(name, 0, slot.size // len(names)) for name in names]
    # In 2024, a model with a key for each query keeps each head's three blocks together.
    together = model.heads == model.kv_heads and not has_toc
    blocks = [] if together else [(names[0], head) for head in range(model.heads)]
    blocks += [(name, head) for head in range(model.kv_heads) for name in names[not together :]]
    size = model.head_size * model.width
    return [Run(name, head * size, (head + 1) * size) for name, head in blocks]


def to_gemma_cpp(model: Model, base: str, tensor: Tensor) -> Tensor:
    """One Hugging Face tensor of a REARRANGED slot, flat and in gemma.cpp's order."""
    if base == "gr_a":
        return -8 * torch.nn.functional.softplus(tensor.float())
    if base == "gr_gate_w":
        return tensor.mT.flatten()
    inner = model.head_size if base == "att_ein" else 1
    return tensor.view(model.width, -1, inner).transpose(0, 1).flatten()


def to_hugging_face(model: Model, base: str, flat: Tensor) -> Tensor:
    """The inverse of `to_gemma_cpp`. For `att_ein`, the elements may be codes or NUQ groups."""
    if base == "gr_a":
        if not (flat <= 0).all():
            raise ValueError("gr_a has a value over 0, which no RecurrentGemma model can express")
        softplus = flat.double() / -8
        return (softplus + (-(-softplus).expm1()).log()).float()
    if base == "gr_gate_w":
        block = model.width // model.heads
        return flat.view(model.heads, block, block).mT.flatten()
    outer = model.heads if base == "att_ein" else 4
    return flat.view(outer, model.width, -1).transpose(0, 1).flatten()
