"""What a GGUF file says before its tensors, as the gguf library parses it."""

import functools
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from fxlathe.checkpoints.files import GGUF, kind_of
from fxlathe.checkpoints.quantised.libraries import library

Described = tuple[str, Any, Any, Any]
"""A tensor's name, type, shape and offset."""

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def is_gguf(path: Path) -> bool:
    return path.is_file() and kind_of(path) == GGUF


def parts_of(name: str) -> list[str]:
    """The names of all the files of a model, from that of one."""
    if not (found := _PART.search(name)):
        return [name]
    numbers = range(1, int(found[1]) + 1)
    return [f"{name[: found.start()]}-{at:05}-of-{found[1]}.gguf" for at in numbers]


@functools.cache
def _reader_class() -> Any:
    gguf = library("gguf")
    array, string = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING

    class Reader(gguf.GGUFReader):  # type: ignore[misc, name-defined]
        """The library takes arrays an element at a time, which is many seconds for a vocabulary."""

        def _get_field_parts(self, start: int, kind: int) -> Any:
            if kind != array or self.byte_order != "I":
                return super()._get_field_parts(start, kind)
            data, parts = memoryview(self.data), []
            (kind, count), at = struct.unpack_from("<IQ", data, start), start + 12
            if kind != string:
                parts = [np.frombuffer(data, self.gguf_scalar_to_np[kind], count, at)]
                at += parts[0].nbytes
            for _ in range(count if kind == string else 0):
                first = at + 8
                at = first + struct.unpack_from("<Q", data, at)[0]
                parts.append(data[first:at])  # type: ignore[arg-type]
            return at - start, parts, range(len(parts)), [array, kind]

    return Reader


def _plain(value: Any) -> Any:
    """A float32 as it was typed."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


@functools.lru_cache(1)  # The model, its tokenizer and its card each ask.
def _header(path: Path, _changed: int) -> tuple[dict[str, Any], list[Described]]:
    try:
        reader = _reader_class()(path)
        metadata = {key: _plain(field.contents()) for key, field in reader.fields.items()}
    except (ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
        raise ValueError(
            f"{path} is truncated, corrupt, or newer than the gguf library ({error}). Download it "
            "again, or upgrade gguf."
        ) from None
    if reader.byte_order != "I":
        raise ValueError(f"{path} is big-endian. Take the model's little-endian file.")
    tensors = [
        (t.name, t.tensor_type, t.shape[::-1].tolist(), t.data_offset) for t in reader.tensors
    ]
    return metadata, tensors


def header_of(path: Path) -> tuple[dict[str, Any], list[Described]]:
    return _header(path.absolute(), path.stat().st_ctime_ns)


def metadata_of(path: Path) -> dict[str, Any]:
    return header_of(first_part(path))[0]


def first_part(path: Path) -> Path:
    """The file that has the metadata."""
    return path.with_name(parts_of(path.name)[0])
