"""The converter's inputs: a raw .bin of f32 values, or a Hugging Face folder."""

import dataclasses
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxlathe.checkpoints.files import check_file, read_json
from fxlathe.checkpoints.gemma_cpp import slots
from fxlathe.checkpoints.gemma_cpp.hf_config import model_of
from fxlathe.checkpoints.gemma_cpp.models import MODELS, Model, known_as, spelled
from fxlathe.checkpoints.gemma_cpp.slots import Run, Slot, raw_bytes, runs, slots_of
from fxlathe.checkpoints.hf_folder import dense_config, weights_in
from fxlathe.checkpoints.safetensors_file import PIECE_VALUES, StoredTensor


class Input:
    """A model and its weights, to be read in the order of a file with or without a `toc`."""

    def __init__(self, path: Path, model: Model | None, *, has_toc: bool) -> None:
        self.has_toc, self.is_folder = has_toc, path.is_dir()
        self.model, self._runs = (_open_folder if self.is_folder else _open_raw)(path, model)

    def label(self, slot: Slot) -> str:
        return f"{slot.name} ({', '.join(slot.hf_shapes)})" if self.is_folder else slot.name

    def pieces(self, slot: Slot) -> Iterator[Tensor]:
        """The slot's values in order, flat, and in the type that they are stored in."""
        for run in runs(self.model, slot, has_toc=self.has_toc):
            stored = self._runs[run]
            if self.is_folder and slot.base in slots.REARRANGED:
                flat = slots.to_gemma_cpp(self.model, slot.base, stored.read())
            elif not self.is_folder and slot.base == "att_w":
                flat = slots.to_hugging_face(self.model, "att_ein", stored.read())
            else:
                flat = None
            yield from stored.pieces() if flat is None else flat.split(PIECE_VALUES)


def _open_raw(path: Path, model: Model | None) -> tuple[Model, dict[Run, StoredTensor]]:
    size = path.stat().st_size if path.is_file() else 0
    # Raw weights have no signature, and may start with any bytes.
    if model is None or size != raw_bytes(model):
        check_file(path, "a raw .bin of f32 weights or a Hugging Face folder")
        raise ValueError(_size_error(path, size, model))
    stored, offset = {}, 0
    for slot in slots_of(model):
        for run in (order := runs(model, slot, has_toc=False)):
            stored[run] = StoredTensor(path, offset, (slot.size // len(order),), torch.float32)
            offset += stored[run].nbytes
    return model, stored


def _size_error(path: Path, size: int, model: Model | None) -> str:
    problem = "a raw file does not name its model"
    advice = {raw_bytes(known): f"It fits --model {spelled(key)}" for key, known in MODELS.items()}
    for (key, kv_heads), words in product((("2b", 1), ("2b", 8), ("7b", 16)), (256000, 256128)):
        old = dataclasses.replace(MODELS[key], vocabulary=words, kv_heads=kv_heads)
        early = f"It fits the {key} of early 2024: --config for {old.describe()}"
        advice.setdefault(raw_bytes(old), early)
    if model is not None:
        problem = f"{known_as(model) or model.describe()} takes {raw_bytes(model)}"
        advice.setdefault(raw_bytes(model) // 2, "That is half: the values must be f32, not 16-bit")
    otherwise = "No standard model has that size: it is cut short, or needs --config"
    return f"{path} has {size} bytes, and {problem}. {advice.get(size, otherwise)}."


def _open_folder(path: Path, model: Model | None) -> tuple[Model, dict[Run, StoredTensor]]:
    config = dense_config(path)
    weights = weights_in(path, config)
    try:
        found = model_of(config)
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot convert {path}: {error}") from None
    if model and model.describe() != found.describe():
        key = known_as(found)
        advice = f"Use --model {spelled(key)}, or none." if key else "Leave the model out."
        raise ValueError(f"{path} is {found.describe()}, not {model.describe()}. {advice}")
    tuned = model.instruction_tuned if model else _has_chat_template(path)
    ends = _end_tokens(path, config)
    if tuned and len(set(ends)) == 1:  # Many such folders leave out the end of a turn.
        ends += found.eos_ids[1:]
    model = dataclasses.replace(found, instruction_tuned=tuned, eos_ids=tuple(dict.fromkeys(ends)))
    _check_tensors(path, weights, model)
    every = (run for slot in slots_of(model) for run in runs(model, slot, has_toc=False))
    return model, {run: weights[run.name].rows(run.start, run.stop) for run in every}


def _check_tensors(path: Path, weights: dict[str, StoredTensor], model: Model) -> None:
    wanted = {name: shape for slot in slots_of(model) for name, shape in slot.hf_shapes.items()}
    for name, shape in wanted.items():
        if name not in weights:
            raise ValueError(f"{path} lacks the tensor {name}.")
        if weights[name].shape != shape:
            raise ValueError(f"{name} is {weights[name].shape}, and the config says {shape}.")
    for name in sorted(weights.keys() - wanted.keys() - {"lm_head.weight"}):
        if not name.endswith(("inv_freq", "normalizer")):
            raise ValueError(f"gemma.cpp has no place for {name}, so the model would change.")
    if (head := weights.get("lm_head.weight")) is not None:
        table = weights["model.embed_tokens.weight"]
        same = map(torch.equal, head.pieces(), table.pieces())
        if head.shape != table.shape or not all(same):
            raise ValueError("lm_head.weight differs from the embedding, and gemma.cpp ties them.")


def _end_tokens(folder: Path, config: dict[str, Any]) -> tuple[int, ...]:
    """Those at which transformers stops."""
    file = folder / "generation_config.json"
    given: Any = read_json(file).get("eos_token_id") if file.exists() else None
    given = config.get("eos_token_id") if given is None else given
    ends: list[Any] = given if isinstance(given, list) and given else [given]
    ends = [1] if given is None else ends
    if not all(type(end) is int and 0 <= end < 1 << 31 for end in ends):
        raise ValueError(f"the eos_token_id of {folder} is {given!r}, not a token's number.")
    return tuple(ends)


def _has_chat_template(folder: Path) -> bool:
    settings = folder / "tokenizer_config.json"
    in_settings = settings.exists() and bool(read_json(settings).get("chat_template"))
    return in_settings or (folder / "chat_template.jinja").exists()
