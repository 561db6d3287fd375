"""Lists and decodes the tensors of an .sbs file."""

import dataclasses
import math
import os
from pathlib import Path

from torch import Tensor

from fxlathe.checkpoints.files import SBS, check_file, errors_as
from fxlathe.checkpoints.gemma_cpp import records
from fxlathe.checkpoints.gemma_cpp.container import NO_TOKENIZER, read_directory
from fxlathe.checkpoints.gemma_cpp.models import MODELS, Model, ModelChoice, resolve, spelled
from fxlathe.checkpoints.gemma_cpp.records import SCALED_NAMES, TYPE_PREFIXES, TYPES
from fxlathe.checkpoints.gemma_cpp.slots import slots_of
from fxlathe.checkpoints.safetensors_file import StoredTensor
from fxlathe.formats import nuq, sfp

_TYPE_OF_PREFIX = {prefix: name for name, prefix in TYPE_PREFIXES.items()}


@dataclasses.dataclass
class SbsTensor:
    """One tensor of a file. Its bytes are read when they are asked for."""

    name: str
    type: str
    """`f32`, `bf16`, `sfp` or `nuq`. Later types are listed, and cannot be decoded."""
    shape: tuple[int, ...]
    scale: float
    blob: StoredTensor = dataclasses.field(repr=False)
    interleaved: bool = dataclasses.field(repr=False)

    def data(self) -> Tensor:
        """The stored bytes, as uint8."""
        return self.blob.read()

    def decode(self) -> Tensor:
        """The f32 weights, with the scale applied."""
        if (spec := TYPES.get(self.type)) is None:
            raise ValueError(f"{self.name} is stored as {self.type}, which fxlathe cannot decode.")
        values = self.data().view(spec.code_type)
        if spec.stream_group:
            values = nuq.decode(values, self.shape, interleaved=self.interleaved)
        elif not values.is_floating_point():
            values = sfp.decode(values)
        return values.float().mul_(self.scale).view(self.shape)


class SbsFile(dict[str, SbsTensor]):
    """A file's tensors by name, in the file's order."""

    version: int
    """Of the container: 1 or 2."""
    has_toc: bool
    model: Model | str
    """The model, or why there is none."""
    tokenizer: bytes | None = None
    """A serialised SentencePiece model, if the file has one."""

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
    with errors_as(f"cannot read {path}"):
        version, blobs = read_directory(path)
        file = _from_toc(blobs, chosen) if "toc" in blobs else _from_keys(blobs, chosen)
    file.version, file.has_toc = version, "toc" in blobs
    return file


def _from_toc(blobs: dict[str, StoredTensor], model: Model | None) -> SbsFile:
    file = SbsFile()
    for key, kind, rows, cols, scale in records.parse_toc(bytes(blobs["toc"])):
        name = key.removeprefix(TYPE_PREFIXES.get(kind, ""))
        if key not in blobs or name in file:
            raise ValueError(f"it is corrupt: {key} is listed twice, or has no data")
        size = blobs[key].nbytes
        if kind in TYPES and size != (wanted := records.stored_bytes(kind, rows * cols)):
            raise ValueError(
                f"it is corrupt: {name} has {size} bytes, and {rows} x {cols} {kind} take {wanted}"
            )
        file[name] = SbsTensor(name, kind, (rows, cols), scale, blobs[key], interleaved=True)
    file.model = model or "it has no config, so pass model="
    if "config" in blobs:
        file.model = records.parse_config(bytes(blobs["config"]))
    if model and isinstance(file.model, Model) and model.describe() != file.model.describe():
        raise ValueError(f"its config says {file.model.describe()}, not {model.describe()}")
    if "tokenizer" in blobs and (tokenizer := bytes(blobs["tokenizer"])) != NO_TOKENIZER:
        file.tokenizer = tokenizer
    return file


def _from_keys(blobs: dict[str, StoredTensor], model: Model | None) -> SbsFile:
    file = SbsFile()
    for key, blob in blobs.items():
        kind, name = _TYPE_OF_PREFIX.get(key[0]), key[1:]
        if kind is None or name in file or blob.nbytes % TYPES[kind].code_type.itemsize:
            raise ValueError(f"it is corrupt: {key}, of {blob.nbytes} bytes, is not a new tensor")
        count = blob.nbytes // TYPES[kind].code_type.itemsize
        if TYPES[kind].stream_group:
            count = nuq.count_in(count, interleaved=False)
        file[name] = SbsTensor(name, kind, (count,), 1.0, blob, interleaved=False)
    if "scales" in file:
        _hand_out(file.pop("scales"), file)
    file.model = _recognise(file, model)
    for slot in slots_of(file.model) if isinstance(file.model, Model) else ():
        file[slot.name].shape = slot.shape
    return file


def _hand_out(scales: SbsTensor, file: SbsFile) -> None:
    """Gives Griffin's matrices their scales."""
    names = (name.rpartition("_") for name in file)
    order = sorted(
        (int(layer), SCALED_NAMES.index(base), f"{base}_{layer}")
        for base, _, layer in names
        if base in SCALED_NAMES and layer.isdecimal()
    )
    if (scales.type, scales.shape) != ("f32", (len(order),)):
        raise ValueError(f"it is corrupt: {scales.shape[0]} scales for {len(order)} matrices")
    for (*_, name), scale in zip(order, scales.decode().tolist(), strict=True):
        if not math.isfinite(scale):
            raise ValueError(f"it is corrupt: the scale of {name} is {scale}")
        file[name].scale = scale


def _misfit(file: SbsFile, model: Model) -> str | None:
    wanted = {slot.name: slot.size for slot in slots_of(model)}
    for name in {**wanted, **file}:
        count = file[name].shape[0] if name in file else 0
        if count != wanted.get(name, 0):
            return f"{name} has {count} values, not {wanted.get(name, 0)}"
    return None


def _recognise(file: SbsFile, model: Model | None) -> Model | str:
    fitting = next((key for key, known in MODELS.items() if not _misfit(file, known)), "")
    if model and (problem := _misfit(file, model)):
        advice = f" It fits {spelled(fitting)}" if fitting else ""
        raise ValueError(f"it is not {model.describe()}: {problem}.{advice}")
    unknown = "it records no shapes and has the sizes of no standard model, so its config is needed"
    return model or MODELS.get(fitting, unknown)
