"""safetensors files. The library checks them, but writes them neither aligned nor in pieces."""

import hashlib
import json
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from fxlathe.checkpoints.atomic import write_behind
from fxlathe.checkpoints.files import SAFETENSORS, check_file
from fxlathe.checkpoints.manifest import FileRecord
from fxlathe.checkpoints.stored_tensor import StoredTensor
from fxlathe.formats.layout import ALIGNMENT
from fxlathe.kernels.memory import memory_of

TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}
_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


def mapped(path: Path) -> Any:
    """The library's view of the file, once it has checked every offset against its length."""
    check_file(path, SAFETENSORS, own_kind=SAFETENSORS)
    try:
        return safetensors.safe_open(path, framework="pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or corrupt: {error}.") from None


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    """In the file's order. The format has no holes: they follow the header and each other."""
    index, tensors = mapped(path), {}
    offset = 8 + int.from_bytes(bytes(StoredTensor(path, 0, (8,))), "little")
    for name in index.offset_keys():
        described = index.get_slice(name)
        if (kind := described.get_dtype()) not in _TYPES:
            raise ValueError(f"{path} is corrupt, or quantised already: {name!r} is {kind}.")
        tensors[name] = StoredTensor(path, offset, tuple(described.get_shape()), _TYPES[kind])
        offset += tensors[name].nbytes
    return tensors


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> FileRecord:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for piece in _pieces(tensors):
            digest.update(piece)
            write_behind(file, piece)
        return FileRecord(file.tell(), digest.hexdigest())


def _pieces(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    yield _header(tensors)
    for tensor in map(Tensor.detach, tensors.values()):
        values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        is_plain = tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())
        values = tensor if is_plain and tensor.stride() == values.stride() else values.copy_(tensor)
        yield memory_of(values)
        yield bytes(-tensor.nbytes % ALIGNMENT)


def _header(tensors: Mapping[str, Tensor]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "fxlathe"}}
    end = 0
    for name, tensor in tensors.items():
        runs = [(name, TYPE_NAMES[tensor.dtype], tensor.shape, tensor.nbytes)]
        # The format allows no holes, so padding is a tensor too. No real name starts with a dot.
        if gap := -tensor.nbytes % ALIGNMENT:
            runs.append((f".padding.{len(header)}", "U8", torch.Size([gap]), gap))
        for key, kind, shape, size in runs:
            header[key] = {"dtype": kind, "shape": shape, "data_offsets": (end, end + size)}
            end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    return struct.pack("<Q", len(text)) + text
