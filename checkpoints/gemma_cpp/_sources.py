"""The converter's inputs: a raw .bin of f32 values, or a Hugging Face folder."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxlathe.checkpoints.files import check_file, read_json
from fxlathe.checkpoints.gemma_cpp._hf_config import model_of
from fxlathe.checkpoints.gemma_cpp._hf_names import REARRANGED, hf_shapes, runs, to_gemma_cpp
from fxlathe.checkpoints.gemma_cpp._models import MODELS, Model, Slot, known_as, spelled
from fxlathe.checkpoints.hf_folder import HfFolder

# Small enough to stay in cache from the read, through the encoder, to the write.
PIECE_VALUES = 1 << 20


class RawSource:
    """Bare f32 tensors, one after another."""

    tokenizer: Path | None = None

    def __init__(self, path: Path, model: Model | None) -> None:
        size = path.stat().st_size if path.is_file() else 0
        # Raw weights have no signature, and may start with any bytes.
        if model is None or size != model.raw_bytes:
            check_file(path, "a raw .bin of f32 weights or a Hugging Face folder")
            raise ValueError(_size_error(path, size, model))
        self.model, self._path = model, path
        starts = itertools.accumulate((slot.size for slot in model.slots()), initial=0)
        self._starts = dict(zip(model.slots(), starts, strict=False))
        self._buffer = torch.empty(PIECE_VALUES, dtype=torch.float32, device="cpu")

    def label(self, slot: Slot) -> str:
        return slot.name

    def pieces(self, slot: Slot, *, has_toc: bool) -> Iterator[Tensor]:
        """The slot's values in order. Each piece is overwritten by the next."""
        stored = runs(self.model, slot, has_toc=False)
        length = slot.size // len(stored)
        with self._path.open("rb") as file:
            for run in runs(self.model, slot, has_toc=has_toc):
                file.seek(4 * (self._starts[slot] + stored.index(run) * length))
                for done in range(0, length, PIECE_VALUES):
                    piece = self._buffer[: length - done]
                    if file.readinto(piece.numpy().data) != piece.nbytes:
                        raise ValueError(f"{self._path} became shorter while it was being read.")
                    yield piece


def _size_error(path: Path, size: int, model: Model | None) -> str:
    problem = f"{path} has {size} bytes, and a raw file does not name its model."
    if model is not None:
        name = known_as(model) or model.describe()
        problem = f"{path} has {size} bytes, and {name} takes {model.raw_bytes}."
    for key, known in MODELS.items():
        if size == known.raw_bytes:
            return f"{problem} It fits --model {spelled(key)}."
    for key, kv_heads in (("2b", 1), ("2b", 8), ("7b", 16)):
        for vocabulary in (256000, 256128):
            old = dataclasses.replace(MODELS[key], vocabulary=vocabulary, kv_heads=kv_heads)
            if size == old.raw_bytes:
                return f"{problem} It fits the {key} of early 2024: --config for {old.describe()}."
    if model is not None and 2 * size == model.raw_bytes:
        return f"{problem} That is half: the values must be f32, not 16-bit."
    return f"{problem} No standard model has that size: it is cut short, or needs --config."


class FolderSource:
    """A Gemma, Gemma 2 or RecurrentGemma model in safetensors."""

    def __init__(self, path: Path, model: Model | None) -> None:
        self._folder = HfFolder(path)
        try:
            found = model_of(self._folder.config)
        except (ValueError, TypeError) as error:
            raise ValueError(f"cannot convert {path}: {error}") from None
        if model and model.describe() != found.describe():
            key = known_as(found)
            advice = f"Use --model {spelled(key)}, or none." if key else "Leave the model out."
            raise ValueError(f"{path} is {found.describe()}, not {model.describe()}. {advice}")
        tuned = model.instruction_tuned if model else _has_chat_template(path)
        ends = _end_tokens(self._folder)
        if tuned and len(set(ends)) == 1:  # Many such folders leave out the end of a turn.
            ends += found.eos_ids[1:]
        ends = tuple(dict.fromkeys(ends))
        self.model = dataclasses.replace(found, instruction_tuned=tuned, eos_ids=ends)
        self.tokenizer = path / "tokenizer.model" if (path / "tokenizer.model").exists() else None
        self._check_tensors()

    def _check_tensors(self) -> None:
        folder = self._folder
        wanted = {
            n: s for slot in self.model.slots() for n, s in hf_shapes(self.model, slot).items()
        }
        for name, shape in wanted.items():
            if name not in folder.shapes:
                raise ValueError(f"{folder.path} lacks the tensor {name}.")
            if folder.shapes[name] != shape:
                raise ValueError(f"{name} is {folder.shapes[name]}, and the config says {shape}.")
        for name in sorted(folder.shapes.keys() - wanted.keys() - {"lm_head.weight"}):
            if not name.endswith(("inv_freq", "normalizer")):
                raise ValueError(f"gemma.cpp has no place for {name}, so the model would change.")
        if "lm_head.weight" in folder.shapes and not self._head_is_embedding():
            raise ValueError(
                "lm_head.weight differs from the embedding, and gemma.cpp uses one tensor for both."
            )

    def _head_is_embedding(self) -> bool:
        count = self.model.vocabulary * self.model.width
        names = ("lm_head.weight", "model.embed_tokens.weight")
        both = zip(*(self._folder.pieces(name, 0, count) for name in names), strict=True)
        same_shape = self._folder.shapes[names[0]] == self._folder.shapes[names[1]]
        return same_shape and all(torch.equal(head, table) for head, table in both)

    def label(self, slot: Slot) -> str:
        return f"{slot.name} ({', '.join(hf_shapes(self.model, slot))})"

    def pieces(self, slot: Slot, *, has_toc: bool) -> Iterator[Tensor]:
        """The slot's values in order, in the type that they are stored in."""
        for run in runs(self.model, slot, has_toc=has_toc):
            windows = self._folder.pieces(*run)
            if slot.base in REARRANGED:
                windows = iter([to_gemma_cpp(self.model, slot.base, self._folder.tensor(run.name))])
            for window in windows:
                yield from window.split(PIECE_VALUES)


def _end_tokens(folder: HfFolder) -> tuple[int, ...]:
    """Those at which transformers stops."""
    file = folder.path / "generation_config.json"
    given: Any = read_json(file).get("eos_token_id") if file.exists() else None
    given = folder.config.get("eos_token_id") if given is None else given
    ends: list[Any] = (
        given if isinstance(given, list) and given else [1 if given is None else given]
    )
    if not all(type(end) is int and 0 <= end < 1 << 31 for end in ends):
        raise ValueError(f"the eos_token_id of {folder.path} is {given!r}, not a token's number.")
    return tuple(ends)


def _has_chat_template(folder: Path) -> bool:
    settings = folder / "tokenizer_config.json"
    in_settings = settings.exists() and bool(read_json(settings).get("chat_template"))
    return in_settings or (folder / "chat_template.jinja").exists()
