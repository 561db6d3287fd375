"""Lists and decodes the tensors of an .sbs file."""

import dataclasses
import math
import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from fxlathe.checkpoints.files import SBS, check_file
from fxlathe.checkpoints.gemma_cpp._container import Extent, read_directory, read_extent
from fxlathe.checkpoints.gemma_cpp._models import MODELS, Model, ModelChoice, resolve, spelled
from fxlathe.checkpoints.gemma_cpp._records import (
    ELEMENT_BYTES,
    SCALED_NAMES,
    TYPE_PREFIXES,
    parse_config,
    parse_toc,
)
from fxlathe.formats import nuq, sfp

NO_TOKENIZER = b"unavailable"
_TYPE_OF_PREFIX = {prefix: name for name, prefix in TYPE_PREFIXES.items()}


@dataclasses.dataclass(frozen=True)
class SbsTensor:
    """One tensor of a file. Its bytes are read when they are asked for."""

    name: str
    type: str
    """`f32`, `bf16`, `sfp` or `nuq`. Later types are listed, and cannot be decoded."""
    shape: tuple[int, ...]
    scale: float
    _path: Path = dataclasses.field(repr=False)
    _extent: Extent = dataclasses.field(repr=False)
    _interleaved: bool = dataclasses.field(repr=False)

    def data(self) -> Tensor:
        """The stored bytes, as uint8."""
        data = torch.empty(self._extent.size, dtype=torch.uint8, device="cpu")
        with self._path.open("rb") as file:
            file.seek(self._extent.offset)
            if file.readinto(data.numpy().data) != len(data):
                raise ValueError(f"{self._path} became shorter while it was being read.")
        return data

    def decode(self) -> Tensor:
        """The f32 weights, with the scale applied."""
        if self.type == "nuq":
            values = nuq.decode(self.data(), self.shape, interleaved=self._interleaved)
        elif self.type == "sfp":
            values = sfp.decode(self.data())
        else:
            values = self._floats().float()
        return (values if self.scale == 1 else values.mul_(self.scale)).view(self.shape)

    def _floats(self) -> Tensor:
        if self.type not in ("f32", "bf16"):
            raise ValueError(f"{self.name} is stored as {self.type}, which fxlathe cannot decode.")
        return self.data().view(torch.float32 if self.type == "f32" else torch.bfloat16)


@dataclasses.dataclass(frozen=True, eq=False)
class SbsFile(Mapping[str, SbsTensor]):
    """A file's tensors by name, in the file's order."""

    version: int
    """Of the container: 1 or 2."""
    tokenizer: bytes | None = dataclasses.field(repr=False)
    """A serialised SentencePiece model, if the file has one."""
    _tensors: dict[str, SbsTensor] = dataclasses.field(repr=False)
    _model: Model | str = dataclasses.field(repr=False)
    """The model, or why there is none."""
    _has_toc: bool = dataclasses.field(repr=False)

    def __getitem__(self, name: str) -> SbsTensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __str__(self) -> str:
        rows = (f"{t.name:<16} {t.type:<4} {list(t.shape)} x {t.scale:g}" for t in self.values())
        return "\n".join(rows)


def read(path: str | os.PathLike[str], model: ModelChoice | None = None) -> SbsFile:
    """Opens a v1 or v2 file, as a mapping from names to tensors that have `.decode()`.

    Args:
        path: The .sbs file.
        model: For a file of 2024, which records no shapes: a name such as `2b-it`, or a config
            as a dict or a JSON file. The standard models are recognised without it; the tensors
            of any other come out flat.
    """
    path, chosen = Path(path).absolute(), None if model is None else resolve(model)
    check_file(path, "a gemma.cpp .sbs file", own_kind=SBS)
    with path.open("rb") as file:
        try:
            return parse(file, path, chosen)
        except ValueError as error:
            raise ValueError(f"cannot read {path}: {str(error).rstrip('.')}.") from None


def parse(file: BinaryIO, path: Path, model: Model | None) -> SbsFile:
    version, blobs = read_directory(file)
    if "toc" not in blobs:
        tensors = _scaled(file, _from_keys(path, blobs))
        found = _recognise(tensors, model)
        for slot in found.slots() if isinstance(found, Model) else ():
            tensors[slot.name] = dataclasses.replace(tensors[slot.name], shape=slot.shape)
        return SbsFile(version, None, tensors, found, False)
    tensors = _from_toc(file, path, blobs)
    found = model or "it has no config, so pass model="
    if "config" in blobs:
        found = parse_config(read_extent(file, blobs["config"]))
    if model and isinstance(found, Model) and model.describe() != found.describe():
        raise ValueError(f"its config says {found.describe()}, not {model.describe()}")
    tokenizer = read_extent(file, blobs["tokenizer"]) if "tokenizer" in blobs else None
    return SbsFile(version, None if tokenizer == NO_TOKENIZER else tokenizer, tensors, found, True)


def _from_toc(file: BinaryIO, path: Path, blobs: dict[str, Extent]) -> dict[str, SbsTensor]:
    tensors = {}
    for entry in parse_toc(read_extent(file, blobs["toc"])):
        name = entry.name.removeprefix(TYPE_PREFIXES.get(entry.type, ""))
        if entry.name not in blobs or name in tensors:
            raise ValueError(f"it is corrupt: {entry.name} is listed twice, or has no data")
        extent, shape = blobs[entry.name], (entry.rows, entry.cols)
        if entry.type in ELEMENT_BYTES and entry.nbytes != extent.size:
            raise ValueError(
                f"it is corrupt: {name} has {extent.size} bytes, "
                f"and {entry.rows} x {entry.cols} of {entry.type} take {entry.nbytes}"
            )
        tensors[name] = SbsTensor(name, entry.type, shape, entry.scale, path, extent, True)
    return tensors


def _from_keys(path: Path, blobs: dict[str, Extent]) -> dict[str, SbsTensor]:
    tensors = {}
    for key, extent in blobs.items():
        kind, name = _TYPE_OF_PREFIX.get(key[0]), key[1:]
        if kind is None or name in tensors or extent.size % ELEMENT_BYTES[kind]:
            raise ValueError(f"it is corrupt: {key}, of {extent.size} bytes, is not a new tensor")
        count = extent.size // ELEMENT_BYTES[kind]
        if kind == "nuq":
            count = nuq.count_in(count, interleaved=False)
        tensors[name] = SbsTensor(name, kind, (count,), 1.0, path, extent, False)
    return tensors


def _scaled(file: BinaryIO, tensors: dict[str, SbsTensor]) -> dict[str, SbsTensor]:
    """Hands out Griffin's `scales` blob to the matrices."""
    if (blob := tensors.pop("scales", None)) is None:
        return tensors
    places = {}
    for name in tensors:
        base, _, layer = name.rpartition("_")
        if base in SCALED_NAMES and layer.isdecimal():
            places[name] = (int(layer), SCALED_NAMES.index(base))
    if (blob.type, blob.shape) != ("f32", (len(places),)):
        raise ValueError(f"it is corrupt: it has {blob.shape[0]} scales for {len(places)} matrices")
    scales = struct.unpack(f"<{len(places)}f", read_extent(file, blob._extent))
    for name, scale in zip(sorted(places, key=places.__getitem__), scales, strict=True):
        if not math.isfinite(scale):
            raise ValueError(f"it is corrupt: the scale of {name} is {scale}")
        tensors[name] = dataclasses.replace(tensors[name], scale=scale)
    return tensors


def _misfit(tensors: dict[str, SbsTensor], model: Model) -> str | None:
    wanted = {slot.name: slot.size for slot in model.slots()}
    for name in {**wanted, **tensors}:
        count = tensors[name].shape[0] if name in tensors else 0
        if count != wanted.get(name, 0):
            return f"{name} has {count} values, not {wanted.get(name, 0)}"
    return None


def _recognise(tensors: dict[str, SbsTensor], model: Model | None) -> Model | str:
    misfit = model and _misfit(tensors, model)
    if model and not misfit:
        return model
    fitting = next((key for key, known in MODELS.items() if not _misfit(tensors, known)), None)
    if model:
        advice = f" It fits {spelled(fitting)}" if fitting else ""
        raise ValueError(f"it is not {model.describe()}: {misfit}.{advice}")
    if fitting:
        return MODELS[fitting]
    return "it records no shapes and has the sizes of no standard model, so its config is needed"
