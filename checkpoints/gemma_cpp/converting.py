"""Writes an .sbs file, a piece at a time."""

import os
import struct
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from fxlathe.checkpoints.files import check_file, errors_as
from fxlathe.checkpoints.gemma_cpp.container import NO_TOKENIZER, Pieces, write_blobs
from fxlathe.checkpoints.gemma_cpp.inputs import Input
from fxlathe.checkpoints.gemma_cpp.models import MODELS, Model, ModelChoice, known_as, resolve
from fxlathe.checkpoints.gemma_cpp.records import TYPE_PREFIXES, TYPES, config_bytes, toc_entry
from fxlathe.checkpoints.gemma_cpp.slots import Slot, raw_bytes, slots_of, split
from fxlathe.formats import nuq, sfp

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
    if container not in ("v1", "v2"):
        raise ValueError(f"the container is v1 or v2, not {container!r}.")
    if weight_type not in TYPES:
        raise ValueError(f"the weight type is f32, bf16, sfp or nuq, not {weight_type!r}.")
    if container == "v1" and (TYPES[weight_type].stream_group or tokenizer):
        what = "a tokenizer" if tokenizer else "NUQ weights"
        raise ValueError(f"gemma.cpp reads {what} only from a v2 file. Add --container v2.")
    source = Input(weights, None if model is None else resolve(model), has_toc=container == "v2")
    _check_target(target, weights)
    if source.has_toc:
        _check_fits_v2(source.model, weights)
    elif source.is_folder:
        _warn_of_lost_settings(source.model)
    total = raw_bytes(source.model) // 4
    with tqdm(total=total, unit=" weights", unit_scale=True, disable=not progress, delay=1) as bar:
        if source.has_toc:
            vocabulary = _tokenizer_bytes(tokenizer, weights)
            write_blobs(target, 2, _v2_blobs(source, weight_type, vocabulary, bar))
        else:
            write_blobs(target, 1, _v1_blobs(source, weight_type, bar))


def _check_target(target: Path, weights: Path) -> None:
    if target.is_dir():
        raise ValueError(f"{target} is a folder. Give the name of the .sbs file to write.")
    read = (weights, *weights.glob("*.safetensors"), *weights.glob("*.json"))
    if target.exists() and any(path.exists() and target.samefile(path) for path in read):
        raise ValueError(f"{target} is the input, which would be lost. Give another name.")


def _check_fits_v2(model: Model, weights: Path) -> None:
    if model.family != "gemma2":
        raise ValueError(
            f"today's gemma.cpp cannot load the {model.family} family, so a v2 file would be of "
            "no use. Write the v1 container, which the gemma.cpp of 2024 reads."
        )
    if len(model.eos_ids) > 2:
        raise ValueError(
            f"{weights} has the end tokens {list(model.eos_ids)}, and gemma.cpp stops at only two. "
            "Keep two as eos_token_id in its generation_config.json."
        )


def _warn_of_lost_settings(model: Model) -> None:
    def settings(of: Model) -> tuple[object, ...]:
        return of.attention_windows, of.attention_cap, of.final_cap, of.queries_scaled_by_width

    if model.family == "griffin":
        warnings.warn("gemma.cpp has no soft cap on Griffin's logits, so it is lost.", stacklevel=3)
    key = known_as(model)
    if key in ("", "gemma2-2b") or settings(model) != settings(MODELS[key]):
        advice = " Add --container v2, which records them." if model.family == "gemma2" else ""
        lost = "a v1 file records no sizes or settings, and the gemma.cpp of 2024"
        warnings.warn(f"{lost} does not have this model's built in.{advice}", stacklevel=3)
    elif ends := [end for end in model.eos_ids if end not in MODELS[key].eos_ids]:
        warnings.warn(f"a v1 file has no place for the end tokens {ends}.", stacklevel=3)


def _tokenizer_bytes(given: str | os.PathLike[str] | None, weights: Path) -> bytes:
    if not (path := Path(given or weights / "tokenizer.model")).exists() and not given:
        advice = "Give --tokenizer a SentencePiece model to add one."
        warnings.warn(f"the file will hold no tokenizer. {advice}", stacklevel=3)
        return NO_TOKENIZER
    check_file(path, "a SentencePiece model")
    data = path.read_bytes()
    if not data.startswith(b"\n"):  # The protocol buffer's first field: its list of pieces.
        raise ValueError(f"{path} is not a SentencePiece model, such as tokenizer.model.")
    return data


def _v1_blobs(source: Input, weight_type: str, bar: "tqdm[Any]") -> dict[str, Pieces]:
    def order(slot: Slot) -> tuple[int, int]:
        layer = -1 if slot.layer is None else slot.layer
        return layer, (*_FIRST_IN_LAYER, slot.base).index(slot.base)

    slots, has_scales = slots_of(source.model), source.model.family == "griffin"
    scales = {slot.name: 1.0 for slot in slots if has_scales and slot.kind == "matrix"}
    blobs: dict[str, Pieces] = {}
    for slot in sorted(slots, key=order):
        kind = slot.stored_as(weight_type)
        blobs[TYPE_PREFIXES[kind] + slot.name] = _blob(source, slot, kind, scales, bar)
    if has_scales:
        blobs["Fscales"] = (struct.pack("<f", scale) for scale in scales.values())
    return blobs


def _v2_blobs(
    source: Input, weight_type: str, tokenizer: bytes, bar: "tqdm[Any]"
) -> dict[str, Pieces]:
    slots = slots_of(source.model)
    # gemma.cpp splits and rearranges the other types as it loads them, but cannot do so with NUQ.
    if TYPES[weight_type].stream_group:
        slots = tuple(part for slot in slots for part in split(slot))
    kinds = {slot.name: slot.stored_as(weight_type) for slot in slots}
    scales = {name: 1.0 for name, kind in kinds.items() if TYPES[kind].scaled}
    toc = (toc_entry(s.name, kinds[s.name], s.shape, scales.get(s.name, 1.0)) for s in slots)
    blobs = {slot.name: _blob(source, slot, kinds[slot.name], scales, bar) for slot in slots}
    config = config_bytes(source.model, weight_type)
    return {**blobs, "config": [config], "tokenizer": [tokenizer], "toc": toc}


def _blob(
    source: Input, slot: Slot, kind: str, scales: dict[str, float], bar: "tqdm[Any]"
) -> Pieces:
    """If `scales` names the slot, it gets its scale here, in time for the blob that lists them."""
    with errors_as(f"cannot convert {source.label(slot)}"):
        if slot.name in scales:
            scales[slot.name] = max(map(sfp.scale_for, source.pieces(slot)))
        pieces, scale = source.pieces(slot), scales.get(slot.name, 1.0)
        for piece in _in_whole_groups(pieces) if TYPES[kind].stream_group else pieces:
            try:
                encoded = TYPES[kind].encode(sfp.scaled(piece, scale, clamp=source.has_toc))
            except ValueError as error:
                ways = "--container v2 or " if source.model.family == "gemma2" else ""
                cause = f"{error} A v1 Gemma file has no scales, so use {ways}--weight_type bf16."
                if not piece.isfinite().all():
                    cause = "it holds NaN or infinity, which no scale mends. Repair the weights."
                raise ValueError(cause) from None
            bar.update(len(piece))
            yield encoded.view(torch.uint8).numpy().data


def _in_whole_groups(pieces: Iterable[Tensor]) -> Iterator[Tensor]:
    rest = torch.empty(0, dtype=torch.float32, device="cpu")
    for piece in pieces:
        joined = torch.cat((rest, piece.float()))
        whole, rest = joined.tensor_split([len(joined) // nuq.GROUP * nuq.GROUP])
        yield whole
    yield rest
