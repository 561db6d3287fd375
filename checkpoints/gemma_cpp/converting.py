"""Writes an .sbs file, a piece at a time."""

import os
import struct
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from tqdm import tqdm

from fxlathe.checkpoints.atomic import replacing
from fxlathe.checkpoints.files import check_file, errors_as
from fxlathe.checkpoints.gemma_cpp.container import Writer
from fxlathe.checkpoints.gemma_cpp.inputs import Input
from fxlathe.checkpoints.gemma_cpp.models import MODELS, Model, ModelChoice, known_as, resolve
from fxlathe.checkpoints.gemma_cpp.reading import NO_TOKENIZER
from fxlathe.checkpoints.gemma_cpp.records import TYPE_PREFIXES, config_bytes, toc_entry
from fxlathe.checkpoints.gemma_cpp.slots import Slot, raw_bytes, slots_of, split
from fxlathe.formats import nuq, sfp
from fxlathe.formats.nuq import GROUP

# In a v1 file these lead each layer's blobs; the others keep the raw file's order.
_FIRST_IN_LAYER = ("pre_ff_ns", "gating_ein", "linear_w", "qkv_ein")
_ENCODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "f32": Tensor.float,
    "bf16": Tensor.bfloat16,
    "sfp": sfp.encode,
    "nuq": nuq.encode,
}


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
    source = Input(weights, None if model is None else resolve(model), has_toc=container == "v2")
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
    if container == "v1" and source.is_folder:
        _warn_of_lost_settings(source.model)
    vocabulary = _tokenizer_bytes(tokenizer, weights) if container == "v2" else b""
    total = raw_bytes(source.model) // 4
    with (
        replacing(target) as staged,
        staged.open("wb") as file,
        tqdm(total=total, unit=" weights", unit_scale=True, disable=not progress, delay=1) as bar,
    ):
        if container == "v2":
            _write_v2(file, source, weight_type, vocabulary, bar)
        else:
            _write_v1(file, source, weight_type, bar)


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


def _tokenizer_bytes(path: str | os.PathLike[str] | None, weights: Path) -> bytes:
    if not path and not (path := weights / "tokenizer.model").exists():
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


def _type_of(slot: Slot, weight_type: str) -> str:
    if slot.kind == "matrix":
        return weight_type
    return "bf16" if slot.kind == "norm" and weight_type != "f32" else "f32"


def _scale_of(source: Input, slot: Slot) -> float:
    with errors_as(f"cannot convert {source.label(slot)}"):
        return max(map(sfp.scale_for, source.pieces(slot)))


def _blob(
    source: Input, slot: Slot, kind: str, scale: float, bar: "tqdm[Any]"
) -> Iterator[memoryview]:
    pieces = source.pieces(slot)
    for piece in _in_whole_groups(pieces) if kind == "nuq" else pieces:
        try:
            encoded = _ENCODERS[kind](sfp.scaled(piece, scale, clamp=source.has_toc))
        except ValueError as error:
            ways = "--container v2 or " if source.model.family == "gemma2" else ""
            cause = f"{error} A v1 Gemma file has no scales, so use {ways}--weight_type bf16."
            if not piece.isfinite().all():
                cause = "it holds NaN or infinity, which no scale mends. Repair the weights."
            raise ValueError(f"cannot convert {source.label(slot)}: {cause}") from None
        bar.update(len(piece))
        yield encoded.view(torch.uint8).numpy().data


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


def _write_v1(file: BinaryIO, source: Input, weight_type: str, bar: "tqdm[Any]") -> None:
    slots, has_scales = slots_of(source.model), source.model.family == "griffin"
    scales = {slot.name: 1.0 for slot in slots if has_scales and slot.kind == "matrix"}
    writer = Writer(file, 1, len(slots) + has_scales)
    for slot in sorted(slots, key=_v1_place):
        if slot.name in scales:
            scales[slot.name] = _scale_of(source, slot)
        kind, scale = _type_of(slot, weight_type), scales.get(slot.name, 1.0)
        writer.add(TYPE_PREFIXES[kind] + slot.name, _blob(source, slot, kind, scale, bar))
    if has_scales:
        writer.add("Fscales", (struct.pack("<f", scale) for scale in scales.values()))
    writer.finish()


def _write_v2(
    file: BinaryIO, source: Input, weight_type: str, tokenizer: bytes, bar: "tqdm[Any]"
) -> None:
    slots = slots_of(source.model)
    # gemma.cpp splits and rearranges the other types as it loads them, but cannot do so with NUQ.
    if weight_type == "nuq":
        slots = tuple(part for slot in slots for part in split(slot))
    writer, toc = Writer(file, 2, len(slots) + 3), []
    for slot in slots:
        kind, cols = _type_of(slot, weight_type), slot.shape[-1]
        scale = _scale_of(source, slot) if kind in ("sfp", "nuq") else 1.0
        writer.add(slot.name, _blob(source, slot, kind, scale, bar))
        toc.append(toc_entry(slot.name, kind, slot.size // cols, cols, scale))
    writer.add("config", [config_bytes(source.model, weight_type)])
    writer.add("tokenizer", [tokenizer])
    writer.add("toc", toc)
    writer.finish()
