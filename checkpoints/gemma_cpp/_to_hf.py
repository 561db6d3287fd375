"""Builds the Hugging Face model of an .sbs file, without decoding its matrices."""

import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxlathe.checkpoints.gemma_cpp._hf_config import MODEL_TYPES, config_of
from fxlathe.checkpoints.gemma_cpp._hf_names import REARRANGED, hf_shapes, runs, to_hugging_face
from fxlathe.checkpoints.gemma_cpp._models import MODELS, Model, ModelChoice, Slot, known_as
from fxlathe.checkpoints.gemma_cpp._read import SbsFile, SbsTensor, read
from fxlathe.checkpoints.skeleton import assign, compute_buffers, hf_skeleton, import_transformers
from fxlathe.compression.modules import install_all
from fxlathe.compression.packed import PackedWeight
from fxlathe.formats import nuq, sfp
from fxlathe.formats.layout import STEP_COLS, Layout
from fxlathe.formats.nuq_groups import GROUP, GROUP_BYTES, assemble_stream, sfp_codes
from fxlathe.formats.panels import assemble


def to_hf(path: str | os.PathLike[str], model: ModelChoice | None = None) -> Any:
    """The file's model for transformers, in eval mode, with its SFP, NUQ and bf16 matrices packed.

    Args:
        path: A v1 or v2 file of Gemma, Gemma 2 or Griffin.
        model: As for `read`: needed only for a file of 2024 with custom sizes.
    """
    file = read(path, model)
    try:
        if isinstance(file._model, str):
            raise ValueError(file._model)
        # Checked first, so that a corrupt config cannot ask for more than the file holds.
        parts = {slot: _parts(file, file._model, slot) for slot in file._model.slots()}
        built = _build(file, file._model, parts)
    except ValueError as error:
        raise ValueError(f"cannot build a model from {path}: {str(error).rstrip('.')}.") from None
    built.config.name_or_path = Path(path).absolute()  # Where `save` looks for the tokenizer.
    return built


def _build(file: SbsFile, model: Model, parts: dict[Slot, list[SbsTensor]]) -> Any:
    transformers = import_transformers()
    try:
        config = transformers.AutoConfig.for_model(MODEL_TYPES[model.family], **config_of(model))
    except Exception as error:  # The config's own checks raise the hub client's errors.
        raise ValueError(" ".join(str(error).split())) from None
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config.architectures = [model_class.__name__]
    skeleton = hf_skeleton(model_class, config, torch.float32)
    compute_buffers(skeleton)
    packed, dense = {}, {}
    for slot, stored in parts.items():
        shapes = hf_shapes(model, slot)
        for name, values in _hf_values(model, slot, stored, has_toc=file._has_toc):
            if values.type != "f32" and slot.base != "gr_gate_b" and len(shapes[name]) == 2:
                packed[name] = values.packed(*shapes[name])
            else:
                dense[name] = values.floats().view(shapes[name])
    assign(skeleton, dense)
    install_all(skeleton, packed)
    if known_as(model) == "tiny":  # transformers' Gemma has no setting for its soft cap.
        skeleton.lm_head.register_forward_hook(_soft_cap)
    return skeleton.eval()


def _soft_cap(_head: Any, _inputs: Any, logits: Tensor) -> Tensor:
    cap = MODELS["tiny"].final_cap
    return cap * (logits / cap).tanh()


def _parts(file: SbsFile, model: Model, slot: Slot) -> list[SbsTensor]:
    """The tensors that hold a slot: itself, or the ones that a v2 file may split it into."""
    sizes = {part.name: part.size for part in ([slot] if slot.name in file else model.split(slot))}
    for name, size in sizes.items():
        if name not in file:
            raise ValueError(f"it lacks the tensor {slot.name}")
        if (count := math.prod(file[name].shape)) != size:
            raise ValueError(f"{name} has {count} values, and its config says {size}")
    return [file[name] for name in sizes]


@dataclasses.dataclass(frozen=True)
class _Values:
    """Flat weights as they are stored: floats, SFP codes, or the bytes of whole NUQ groups."""

    type: str
    data: Tensor
    count: int
    scale: float

    @classmethod
    def of(cls, tensor: SbsTensor) -> "_Values":
        count = math.prod(tensor.shape)
        if tensor.type == "nuq":
            data = nuq.groups_of(tensor.data(), count, interleaved=tensor._interleaved).flatten()
        else:
            data = tensor.data() if tensor.type == "sfp" else tensor._floats()
        return cls(tensor.type, data, count, tensor.scale)

    def cut_at(self, unit: int) -> "_Values":
        """The same weights, in a form that can be cut every `unit` values.

        NUQ's centres are SFP codes, so where a cut would split a group they lose nothing as SFP.
        """
        return self if unit % GROUP == 0 else self.ungrouped()

    def ungrouped(self) -> "_Values":
        if self.type != "nuq":
            return self
        codes = sfp_codes(self.data.view(-1, GROUP_BYTES))[: self.count]
        return _Values("sfp", codes, self.count, self.scale)

    def floats(self) -> Tensor:
        values = self.ungrouped()
        return (
            sfp.decode(values.data) if values.type == "sfp" else values.data.float()
        ) * self.scale

    def packed(self, rows: int, cols: int) -> PackedWeight:
        values = self.ungrouped() if cols % STEP_COLS else self
        layout = Layout(values.type, rows, cols)
        if values.type == "nuq":
            return PackedWeight(layout, assemble_stream(layout, values.data, self.scale))
        codes = values.data.view(rows, cols)
        if layout.padded_cols > cols:
            codes = torch.nn.functional.pad(codes, (0, layout.padded_cols - cols))
        scale = torch.tensor([self.scale], dtype=torch.float32, device="cpu")
        return PackedWeight(layout, assemble(layout, codes, scale))


def _hf_values(
    model: Model, slot: Slot, stored: list[SbsTensor], *, has_toc: bool
) -> Iterator[tuple[str, _Values]]:
    """Deals a slot's values out to its Hugging Face tensors. All its runs have the same length."""
    order = runs(model, slot, has_toc=has_toc)
    length = slot.size // len(order)
    rearranged = slot.base in REARRANGED and not stored[0].name.startswith("att_w")
    pieces: dict[str, list[_Values]] = {}
    remaining = iter(order)
    for tensor in stored:
        values = _Values.of(tensor)
        if rearranged and slot.base != "att_ein":
            values = _Values("f32", values.floats(), values.count, 1.0)
        elif rearranged or values.count > length:
            values = values.cut_at(model.head_size if rearranged else length)
        for data in values.data.chunk(values.count // length):
            data = to_hugging_face(model, slot.base, data) if rearranged else data
            piece = _Values(values.type, data, length, values.scale)
            pieces.setdefault(next(remaining).name, []).append(piece)
    for name, (first, *rest) in pieces.items():
        data = torch.cat([piece.data for piece in (first, *rest)]) if rest else first.data
        yield name, _Values(first.type, data, length * (1 + len(rest)), first.scale)
