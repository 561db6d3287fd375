"""Opens an .sbs file for transformers: its tokenizer, and its model with the matrices packed."""

import importlib.util
import math
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.checkpoints.files import check_file, errors_as
from fxlathe.checkpoints.gemma_cpp import slots
from fxlathe.checkpoints.gemma_cpp.hf_config import MODEL_TYPES, config_of
from fxlathe.checkpoints.gemma_cpp.models import MODELS, Model, ModelChoice, known_as
from fxlathe.checkpoints.gemma_cpp.reading import SbsFile, read
from fxlathe.checkpoints.gemma_cpp.records import TYPES
from fxlathe.checkpoints.gemma_cpp.slots import Slot, runs, slots_of, split
from fxlathe.checkpoints.hugging_face import compute_buffers, import_transformers, on_meta
from fxlathe.compression.modules import install_all
from fxlathe.compression.packed import PackedWeight
from fxlathe.formats import nuq
from fxlathe.formats.layout import STEP_COLS, Layout
from fxlathe.formats.panels import assemble
from fxlathe.formats.table import FORMATS

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.spm", "tokenizer.model")
_TURN_MARKS = ["<start_of_turn>", "<end_of_turn>"]
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<start_of_turn>"
    "{{ 'model' if message.role == 'assistant' else 'user' }}\n"
    "{{ message.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def tokenizer_of(path: Path) -> Any:
    """From the file itself, or else from a tokenizer in the same folder, or else None."""
    transformers, file = import_transformers(), read(path)
    if (pieces := file.tokenizer) is None:
        beside = next(filter(Path.exists, map(path.with_name, _TOKENIZER_FILES)), None)
        if beside is None:
            return None
        if beside.suffix == ".json":
            return transformers.AutoTokenizer.from_pretrained(path.parent, trust_remote_code=False)
        check_file(beside, "a SentencePiece model")
        pieces = beside.read_bytes()
    if importlib.util.find_spec("sentencepiece") is None:
        raise ImportError("this needs SentencePiece: pip install sentencepiece protobuf")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.model").write_bytes(pieces)
        tokenizer = transformers.GemmaTokenizer.from_pretrained(folder, add_bos_token=True)
    # A file of 2024 does not say how it was tuned, but names such as 2b-it-sfp.sbs do.
    tuned = "it" in re.split(r"[^a-z]", path.stem.lower())
    if file.has_toc and isinstance(file.model, Model):
        tuned = file.model.instruction_tuned
    if tuned and set(_TURN_MARKS) <= tokenizer.get_vocab().keys():
        tokenizer.add_special_tokens({"extra_special_tokens": _TURN_MARKS})
        tokenizer.chat_template = _CHAT_TEMPLATE
    return tokenizer


def to_hf(path: str | os.PathLike[str], model: ModelChoice | None = None) -> Any:
    """The file's model for transformers, in eval mode, with its SFP, NUQ and bf16 matrices packed.

    Args:
        path: A v1 or v2 file of Gemma, Gemma 2 or Griffin.
        model: As for `read`: needed only for a file of 2024 with custom sizes.
    """
    file = read(path, model)
    with errors_as(f"cannot build a model from {path}"):
        if isinstance(file.model, str):
            raise ValueError(file.model)
        # Checked first, so that a corrupt config cannot ask for more than the file holds.
        stored = list(_stored_slots(file, file.model))
        built = _skeleton(file.model)
        weights = dict(pair for slot in stored for pair in _weights(file, file.model, slot))
    dense = {name: weight for name, weight in weights.items() if isinstance(weight, Tensor)}
    built.load_state_dict(dense, strict=False, assign=True)
    built.tie_weights()
    install_all(built, {n: w for n, w in weights.items() if isinstance(w, PackedWeight)})
    if known_as(file.model) == "tiny":  # transformers' Gemma has no setting for its soft cap.
        built.lm_head.register_forward_hook(_soft_cap)
    built.config.name_or_path = Path(path).absolute()  # Where `save` looks for the tokenizer.
    return built.eval()


def _stored_slots(file: SbsFile, model: Model) -> Iterator[Slot]:
    """Each slot, or the parts that a v2 file has split it into."""
    for slot in slots_of(model):
        for part in [slot] if slot.name in file else split(slot):
            if part.name not in file:
                raise ValueError(f"it lacks the tensor {slot.name}")
            if (count := math.prod(file[part.name].shape)) != part.size:
                raise ValueError(f"{part.name} has {count} values, and its config says {part.size}")
            yield part


def _skeleton(model: Model) -> Any:
    transformers = import_transformers()
    try:
        config = transformers.AutoConfig.for_model(MODEL_TYPES[model.family], **config_of(model))
    except Exception as error:  # The config's own checks raise the hub client's errors.
        raise ValueError(" ".join(str(error).split())) from None
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config.architectures = [model_class.__name__]
    return compute_buffers(on_meta(model_class, config))


def _soft_cap(_head: nn.Module, _inputs: Any, logits: Tensor) -> Tensor:
    cap = MODELS["tiny"].final_cap
    return cap * (logits / cap).tanh()


def _weights(
    file: SbsFile, model: Model, slot: Slot
) -> Iterator[tuple[str, Tensor | PackedWeight]]:
    """Deals a slot's elements out to its Hugging Face tensors: floats, codes or NUQ's groups."""
    tensor, order = file[slot.name], runs(model, slot, has_toc=file.has_toc)
    kind, shape = tensor.type, slot.hf_shapes[order[0].name]
    if kind not in TYPES.keys() & FORMATS or len(shape) != 2 or slot.base == "gr_gate_b":
        kind, data = "f32", tensor.decode()
    elif not TYPES[kind].stream_group:
        data = tensor.data().view(TYPES[kind].code_type)
    else:
        data = nuq.groups_of(tensor.data(), slot.size, interleaved=tensor.interleaved)
        cut = model.head_size if slot.base == "att_ein" else slot.size // len(order)
        # The centres are SFP codes, so a group that has to be cut or padded loses nothing as SFP.
        if ((order[1:] or slot.base == "att_ein") and cut % nuq.GROUP) or shape[1] % STEP_COLS:
            kind, data = "sfp", nuq.sfp_codes(data)[: slot.size]
    blocks = data.view(len(order), -1)
    for name, shape in slot.hf_shapes.items():
        own = [block for block, run in zip(blocks, order, strict=True) if run.name == name]
        flat = torch.cat(own) if own[1:] else own[0]
        if slot.base in slots.REARRANGED:
            flat = slots.to_hugging_face(model, slot.base, flat)
        if kind == "f32":
            yield name, flat.view(shape)
        else:
            yield name, _packed(Layout(kind, shape[0], shape[1]), flat, tensor.scale)


def _packed(layout: Layout, flat: Tensor, scale: float) -> PackedWeight:
    codes = flat
    if not layout.spec.stream_group:
        codes = flat.view(layout.rows, layout.cols)
        if layout.padded_cols > layout.cols:
            codes = nn.functional.pad(codes, (0, layout.padded_cols - layout.cols))
    scales = torch.tensor([scale], dtype=torch.float32, device="cpu")
    return PackedWeight(layout, assemble(layout, codes, scales))
