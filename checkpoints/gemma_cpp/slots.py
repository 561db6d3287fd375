"""The tensors that a gemma.cpp model has, and where each lies in a Hugging Face state dict."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fxlathe.checkpoints.gemma_cpp.models import Model

REARRANGED = ("att_ein", "gr_conv_w", "gr_gate_w", "gr_a")
"""The tensors that `to_gemma_cpp` changes. The others are runs of the same values."""

# For each slot that a v2 file may split, which of its Hugging Face tensors each part holds.
_PARTS = {
    "qkv_ein": {"qkv1_w": slice(1), "qkv2_w": slice(1, 3)},
    "gating_ein": {"gating1_w": slice(1), "gating2_w": slice(1, 2)},
    "att_ein": {"att_w": slice(1)},
}


class Slot(NamedTuple):
    """One tensor of a model."""

    base: str
    kind: str
    """A `matrix` takes the weight type, a `norm` at least bf16, and a `plain` one f32."""
    shape: tuple[int, ...]
    hf_shapes: dict[str, tuple[int, ...]]
    """The Hugging Face tensors that make it up."""
    layer: int | None = None

    @property
    def name(self) -> str:
        return self.base if self.layer is None else f"{self.base}_{self.layer}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def stored_as(self, weight_type: str) -> str:
        others = "bf16" if self.kind == "norm" and weight_type != "f32" else "f32"
        return weight_type if self.kind == "matrix" else others


class Run(NamedTuple):
    """A range of the rows of one Hugging Face tensor."""

    name: str
    start: int
    stop: int


@functools.lru_cache(16)
def slots_of(model: Model) -> tuple[Slot, ...]:
    """Every tensor, in the order of the raw .bin."""
    norm = "final_norm" if model.family == "griffin" else "norm"
    return (
        _slot("c_embedding", "norm", (model.vocabulary, model.width), "model.embed_tokens.weight"),
        _slot("c_final_norm", "norm", (model.width,), f"model.{norm}.weight"),
        *(slot._replace(layer=at) for at in range(model.layers) for slot in _layer(model, at)),
    )


def raw_bytes(model: Model) -> int:
    return 4 * sum(slot.size for slot in slots_of(model))


def _slot(base: str, kind: str, shape: tuple[int, ...], *names: str) -> Slot:
    """One Hugging Face tensor of this shape, or a stack of two."""
    return Slot(base, kind, (2, *shape) if names[1:] else shape, dict.fromkeys(names, shape))


def _layer(model: Model, layer: int) -> Iterator[Slot]:
    d, f, h, k, q = model.width, model.hidden, model.heads, model.kv_heads, model.head_size
    griffin, at = model.family == "griffin", f"model.layers.{layer}"
    mixer = f"{at}.temporal_block" if griffin else f"{at}.self_attn"
    mlp = f"{at}.mlp_block" if griffin else f"{at}.mlp"
    gate, up, down = (f"{mlp}.{part}_proj" for part in ("gate", "up", "down"))
    if attends := not griffin or layer % 3 == 2:
        yield Slot("att_ein", "matrix", (h, d, q), {f"{mixer}.o_proj.weight": (d, h * q)})
        heads = {f"{mixer}.{part}_proj.weight": h if part == "q" else k for part in "qkv"}
        yield Slot("qkv_ein", "matrix", (h + 2 * k, q, d), {n: (heads[n] * q, d) for n in heads})
    else:
        for part in ("x", "y", "out"):
            yield _slot(f"gr_lin_{part}_w", "matrix", (d, d), f"{mixer}.linear_{part}.weight")
            yield _slot(f"gr_lin_{part}_b", "plain", (d,), f"{mixer}.linear_{part}.bias")
        yield Slot("gr_conv_w", "plain", (4, d), {f"{mixer}.conv_1d.weight": (d, 1, 4)})
        yield _slot("gr_conv_b", "plain", (d,), f"{mixer}.conv_1d.bias")
        gates = (f"{mixer}.rg_lru.input_gate", f"{mixer}.rg_lru.recurrent_gate")
        yield _slot("gr_gate_w", "matrix", (h, d // h, d // h), *(f"{g}_weight" for g in gates))
        yield Slot("gr_gate_b", "plain", (2, d), {f"{g}_bias": (h, d // h) for g in gates})
        yield _slot("gr_a", "plain", (d,), f"{mixer}.rg_lru.recurrent_param")
    yield _slot("gating_ein", "matrix", (f, d), f"{gate}.weight", f"{up}.weight")
    yield _slot("linear_w", "matrix", (d, f), f"{down}.weight")
    norms = {
        "gemma": ("input_layer", "post_attention_layer"),
        "gemma2": (
            *("input_layer", "pre_feedforward_layer"),
            *("post_attention_layer", "post_feedforward_layer"),
        ),
        "griffin": ("temporal_pre_", "channel_pre_"),
    }[model.family]
    for base, name in zip(("pre_att", "pre_ff", "post_att", "post_ff"), norms, strict=False):
        yield _slot(f"{base}_ns", "norm", (d,), f"{at}.{name}norm.weight")
    if griffin:
        yield _slot("ffw_gat_b", "plain", (f,), f"{gate}.bias", f"{up}.bias")
        yield _slot("ffw_out_b", "plain", (d,), f"{down}.bias")
        if attends:
            yield _slot("attn_ob", "plain", (d,), f"{mixer}.o_proj.bias")


def split(slot: Slot) -> list[Slot]:
    """What a v2 file may hold in a slot's place: the matrices that gemma.cpp multiplies by."""
    parts = []
    for base, chosen in _PARTS.get(slot.base, {}).items():
        shapes = dict(list(slot.hf_shapes.items())[chosen])
        rows, cols = zip(*shapes.values(), strict=True)
        parts.append(Slot(base, slot.kind, (sum(rows), cols[0]), shapes, slot.layer))
    return parts or [slot]


def runs(model: Model, slot: Slot, *, has_toc: bool) -> list[Run]:
    """What a slot's values are, in order. All its runs have the same size."""
    if not slot.base.startswith("qkv"):
        return [Run(name, 0, shape[0]) for name, shape in slot.hf_shapes.items()]
    heads = [
        Run(name, start, start + model.head_size)
        for name, (rows, _) in slot.hf_shapes.items()
        for start in range(0, rows, model.head_size)
    ]
    # The queries come first. In 2024, not if each has a key: a head's three blocks stay together.
    apart = has_toc or model.heads != model.kv_heads
    return sorted(heads, key=lambda run: (apart and "q_proj" not in run.name, run.start))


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
