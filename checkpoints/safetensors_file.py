"""safetensors files. The library checks them, but neither reads nor writes them in pieces."""

import dataclasses
import hashlib
import json
import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from fxlathe.checkpoints.atomic import write_behind
from fxlathe.checkpoints.files import SAFETENSORS, check_file
from fxlathe.compression.lazy import loaded
from fxlathe.formats.layout import ALIGNMENT
from fxlathe.kernels.memory import memory_of

TYPE_NAMES = {
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}
_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
# Small enough to stay in cache from the read, through an encoder, to the write.
PIECE_VALUES = 1 << 20


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still in a file of any kind, in row-major order from `offset` on."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.uint8

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> "StoredTensor":
        offset = self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        shape = min(stop, self.shape[0]) - start, *self.shape[1:]
        return StoredTensor(self.path, offset, shape, self.dtype)

    def read(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if self.nbytes and file.readinto(memory_of(tensor)) != self.nbytes:
                raise ValueError(f"{self.path} became shorter while it was being read.")
        return tensor

    def pieces(self) -> Iterator[Tensor]:
        """All the values in order, flat, with only a few of them in memory at a time."""
        flat = dataclasses.replace(self, shape=(math.prod(self.shape),))
        for start in range(0, flat.shape[0], PIECE_VALUES):
            yield flat.rows(start, start + PIECE_VALUES).read()

    def __bytes__(self) -> bytes:
        return self.read().numpy().tobytes()


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    """In the file's order. The format has no holes: they follow the header and each other."""
    check_file(path, SAFETENSORS, own_kind=SAFETENSORS)
    try:
        index = safetensors.safe_open(path, framework="pt")  # It checks every offset.
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or corrupt: {error}.") from None
    tensors, offset = {}, 8 + int.from_bytes(bytes(StoredTensor(path, 0, (8,))), "little")
    for name in index.offset_keys():
        described = index.get_slice(name)
        if (kind := described.get_dtype()) not in _TYPES:
            raise ValueError(f"{path} is corrupt, or quantised already: {name!r} is {kind}.")
        tensors[name] = StoredTensor(path, offset, tuple(described.get_shape()), _TYPES[kind])
        offset += tensors[name].nbytes
    return tensors


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Starts each at a multiple of ALIGNMENT. Returns the manifest's record of the file."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for piece in _pieces(tensors):
            digest.update(piece)
            write_behind(file, piece)
        return {"bytes": file.tell(), "sha256": digest.hexdigest()}


def _pieces(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    padded = {}
    for name, tensor in tensors.items():
        padded[name] = tensor.detach()
        # The format allows no holes, so padding is a tensor too. No real name starts with a dot.
        if gap := -tensor.nbytes % ALIGNMENT:
            padded[f".padding.{len(padded)}"] = torch.zeros(gap, dtype=torch.uint8, device="cpu")
    header: dict[str, object] = {"__metadata__": {"format": "fxlathe"}}
    end = 0
    for name, tensor in padded.items():
        kind, start, end = TYPE_NAMES[tensor.dtype], end, end + tensor.nbytes
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    yield struct.pack("<Q", len(text)) + text
    for tensor in padded.values():
        values = loaded(tensor.cpu()).resolve_conj().resolve_neg().contiguous()
        yield memory_of(values)
