"""Writes an .sbs file, a piece at a time."""

import os
import struct
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from tqdm import tqdm

from fxlathe.checkpoints.atomic import replacing
from fxlathe.checkpoints.files import check_file
from fxlathe.checkpoints.gemma_cpp._container import Writer
from fxlathe.checkpoints.gemma_cpp._hf_names import REARRANGED, to_hugging_face
from fxlathe.checkpoints.gemma_cpp._models import (
    MODELS,
    Model,
    ModelChoice,
    Slot,
    known_as,
    resolve,
)
from fxlathe.checkpoints.gemma_cpp._read import NO_TOKENIZER
from fxlathe.checkpoints.gemma_cpp._records import TYPE_PREFIXES, Entry, config_bytes, toc_bytes
from fxlathe.checkpoints.gemma_cpp._sources import FolderSource, RawSource
from fxlathe.formats import nuq, sfp
from fxlathe.formats.nuq_groups import GROUP

# In a v1 file these lead each layer's blobs; the others keep the raw file's order.
_FIRST_IN_LAYER = ("pre_ff_ns", "gating_ein", "linear_w", "qkv_ein")


def convert(
    weights: str | os.PathLike[str],
    compressed_weights: str | os.PathLike[str],
    model: ModelChoice | None = None,
    weight_type: str = "sfp",
    *,
    container: str = "v1",
    tokenizer: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> None:
    """Writes the file that gemma.cpp's converter would. It appears whole or not at all.

    Args:
        weights: A raw .bin, or a Hugging Face Gemma, Gemma 2 or RecurrentGemma folder.
        compressed_weights: The .sbs file to write or replace.
        model: A name such as `2b-it`, or a config as a dict or a JSON file. A folder needs none.
        weight_type: `f32`, `bf16` or `sfp`; in a v2 file also `nuq`.
        container: `v1` for the gemma.cpp of 2024, or `v2` for today's, which takes Gemma 2.
        tokenizer: A SentencePiece model for a v2 file. The default is the folder's own.
        progress: Whether to show a bar on stderr.
    """
    weights, target, weight_type = Path(weights), Path(compressed_weights), weight_type.lower()
    _check_choices(weight_type, container, tokenizer)
    chosen = None if model is None else resolve(model)
    source = FolderSource(weights, chosen) if weights.is_dir() else RawSource(weights, chosen)
    _check_target(target, weights)
    if container == "v2" and source.model.family != "gemma2":
        raise ValueError(
            f"today's gemma.cpp cannot load the {source.model.family} family, so a v2 file would "
            "be of no use. Write the v1 container, which the gemma.cpp of 2024 reads."
        )
    if container == "v2" and len(ends := source.model.eos_ids) > 2:
        raise ValueError(
            f"{weights} has the end tokens {list(ends)}, and gemma.cpp stops at only two. Keep two "
            "as eos_token_id in its generation_config.json."
        )
    if container == "v1" and isinstance(source, FolderSource):
        _warn_of_lost_settings(source.model)
    vocabulary = _tokenizer_bytes(tokenizer or source.tokenizer) if container == "v2" else b""
    total = source.model.raw_bytes // 4
    with (
        replacing(target) as staged,
        staged.open("wb") as file,
        tqdm(total=total, unit=" weights", unit_scale=True, disable=not progress, delay=1) as bar,
    ):
        encoder = _Encoder(source, weight_type, container == "v2", bar)
        if container == "v2":
            _write_v2(file, encoder, vocabulary)
        else:
            _write_v1(file, encoder)


def _check_choices(weight_type: str, container: str, tokenizer: object) -> None:
    if container not in ("v1", "v2"):
        raise ValueError(f"the container is v1 or v2, not {container!r}.")
    if weight_type not in TYPE_PREFIXES:
        raise ValueError(f"the weight type is f32, bf16, sfp or nuq, not {weight_type!r}.")
    if container == "v1" and (weight_type == "nuq" or tokenizer):
        what = "a tokenizer" if tokenizer else "NUQ weights"
        raise ValueError(f"gemma.cpp reads {what} only from a v2 file. Add --container v2.")


def _check_target(target: Path, weights: Path) -> None:
    if target.is_dir():
        raise ValueError(f"{target} is a folder. Give the name of the .sbs file to write.")
    inputs = weights.iterdir() if weights.is_dir() else [weights]
    read = (path for path in inputs if path == weights or path.suffix in (".safetensors", ".json"))
    if target.exists() and any(path.exists() and target.samefile(path) for path in read):
        raise ValueError(f"{target} is the input, which would be lost. Give another name.")


def _warn_of_lost_settings(model: Model) -> None:
    def settings(of: Model) -> tuple[object, ...]:
        return of.attention_windows, of.attention_cap, of.final_cap, of.queries_scaled_by_width

    if model.family == "griffin":
        warnings.warn("gemma.cpp has no soft cap on Griffin's logits, so it is lost.", stacklevel=3)
    key = known_as(model)
    if key is None or key == "gemma2-2b" or settings(model) != settings(MODELS[key]):
        advice = " Add --container v2, which records them." if model.family == "gemma2" else ""
        warnings.warn(
            "a v1 file records no sizes or settings, and the gemma.cpp of 2024 does not have this "
            f"model's built in.{advice}",
            stacklevel=3,
        )
    elif lost := [end for end in model.eos_ids if end not in MODELS[key].eos_ids]:
        warnings.warn(f"a v1 file has no place for the end tokens {lost}.", stacklevel=3)


def _tokenizer_bytes(path: str | os.PathLike[str] | None) -> bytes:
    if path is None:
        warnings.warn(
            "the file will hold no tokenizer. Give --tokenizer a SentencePiece model to add one.",
            stacklevel=3,
        )
        return NO_TOKENIZER
    check_file(Path(path), "a SentencePiece model")
    data = Path(path).read_bytes()
    if not data.startswith(b"\n"):  # The protocol buffer's first field: its list of pieces.
        raise ValueError(f"{path} is not a SentencePiece model, such as tokenizer.model.")
    return data


class _Encoder:
    """Turns a source's tensors into the bytes of their blobs."""

    def __init__(
        self, source: RawSource | FolderSource, weight_type: str, has_toc: bool, bar: "tqdm[Any]"
    ) -> None:
        self.model, self.weight_type = source.model, weight_type
        self._source, self._has_toc, self._bar = source, has_toc, bar

    def type_of(self, slot: Slot) -> str:
        if slot.kind == "matrix":
            return self.weight_type
        return "bf16" if slot.kind == "norm" and self.weight_type != "f32" else "f32"

    def _pieces(self, slot: Slot, part: Slot) -> Iterator[Tensor]:
        """The values of `part`, which is the slot itself or one that it splits into."""
        pieces = self._source.pieces(slot, has_toc=self._has_toc)
        if part == slot:
            yield from pieces
        elif slot.base in REARRANGED:
            whole = torch.cat([piece.clone() for piece in pieces])
            yield to_hugging_face(self.model, slot.base, whole)
        else:
            start = 0 if part == self.model.split(slot)[0] else slot.size - part.size
            for piece in pieces:
                if len(inside := piece[max(start, 0) : max(start + part.size, 0)]):
                    yield inside
                start -= len(piece)

    def scale_of(self, slot: Slot, part: Slot) -> float:
        try:
            return max(map(sfp.scale_for, self._pieces(slot, part)))
        except ValueError as error:
            raise ValueError(f"cannot convert {self._source.label(slot)}: {error}") from None

    def blob(self, slot: Slot, part: Slot, scale: float) -> Iterator[memoryview]:
        kind, pieces = self.type_of(slot), self._pieces(slot, part)
        for piece in _in_whole_groups(pieces) if kind == "nuq" else pieces:
            try:
                encoded = _encode(sfp.scaled(piece, scale, clamp=self._has_toc), kind)
            except ValueError as error:
                if not piece.isfinite().all():
                    raise ValueError(
                        f"cannot convert {self._source.label(slot)}: it holds NaN or infinity, "
                        "which no scale brings into range. Repair the weights."
                    ) from None
                ways = "--container v2 or " if self.model.family == "gemma2" else ""
                raise ValueError(
                    f"cannot convert {self._source.label(slot)}: {error} A v1 Gemma file has no "
                    f"scales, so use {ways}--weight_type bf16."
                ) from None
            self._bar.update(len(piece))
            yield encoded.view(torch.uint8).numpy().data


def _encode(values: Tensor, kind: str) -> Tensor:
    if kind in ("f32", "bf16"):
        return values.to(torch.float32 if kind == "f32" else torch.bfloat16)
    return nuq.encode(values) if kind == "nuq" else sfp.encode(values)


def _in_whole_groups(pieces: Iterable[Tensor]) -> Iterator[Tensor]:
    rest = torch.empty(0, dtype=torch.float32, device="cpu")
    for piece in pieces:
        joined = torch.cat((rest, piece.float()))
        whole, rest = joined.tensor_split([len(joined) // GROUP * GROUP])
        yield whole
    yield rest


def _v1_place(slot: Slot) -> tuple[int, int]:
    layer = -1 if slot.layer is None else slot.layer
    return layer, (*_FIRST_IN_LAYER, slot.base).index(slot.base)


def _write_v1(file: BinaryIO, encoder: _Encoder) -> None:
    slots, scales = encoder.model.slots(), {}
    writer = Writer(file, 1, len(slots) + (encoder.model.family == "griffin"))
    for slot in sorted(slots, key=_v1_place):
        if encoder.model.family == "griffin" and slot.kind == "matrix":
            scales[slot] = encoder.scale_of(slot, slot)
        key = TYPE_PREFIXES[encoder.type_of(slot)] + slot.name
        writer.add(key, encoder.blob(slot, slot, scales.get(slot, 1.0)))
    if scales:
        writer.add("Fscales", (struct.pack("<f", scales[s]) for s in slots if s in scales))
    writer.finish()


def _write_v2(file: BinaryIO, encoder: _Encoder, tokenizer: bytes) -> None:
    # gemma.cpp splits and rearranges the other types as it loads them, but cannot do so with NUQ.
    parts = [
        (slot, part)
        for slot in encoder.model.slots()
        for part in (encoder.model.split(slot) if encoder.type_of(slot) == "nuq" else [slot])
    ]
    writer, entries = Writer(file, 2, len(parts) + 3), []
    for slot, part in parts:
        kind, cols = encoder.type_of(slot), part.shape[-1]
        scale = encoder.scale_of(slot, part) if kind in ("sfp", "nuq") else 1.0
        writer.add(part.name, encoder.blob(slot, part, scale))
        entries.append(Entry(part.name, kind, part.size // cols, cols, scale))
    writer.add("config", [config_bytes(encoder.model, encoder.weight_type)])
    writer.add("tokenizer", [tokenizer])
    writer.add("toc", [toc_bytes(entries)])
    writer.finish()
