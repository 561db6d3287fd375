"""The .sbs blob store: named runs of bytes, with a directory at the start (v1) or the end (v2)."""

import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

from fxlathe.checkpoints.atomic import replacing, write_behind
from fxlathe.checkpoints.safetensors_file import StoredTensor
from fxlathe.formats.layout import round_up

NO_TOKENIZER = b"unavailable"
_MAGIC = b"SBS\n"
_HEADER = struct.Struct("<4sIQ")
_KEY_BYTES = 16
_BLOB_UNIT = 256
_FILE_UNIT = 65536
_MOST_BLOBS = 16383

Pieces = Iterable[bytes | memoryview]


def _directory_bytes(count: int) -> int:
    return round_up(_HEADER.size + 32 * count, _BLOB_UNIT)


def read_directory(path: Path) -> tuple[int, dict[str, StoredTensor]]:
    """The container's version and its blobs, every one of which lies inside the file."""
    if (length := path.stat().st_size) < _BLOB_UNIT:
        raise ValueError(f"it is truncated or no .sbs file: it has only {length} bytes")
    file = StoredTensor(path, 0, (length,))
    magic, count, size = _HEADER.unpack(bytes(file.rows(0, _HEADER.size)))
    if magic != _MAGIC:
        raise ValueError("it does not start like an .sbs file (compress-weights converts a .bin)")
    version, start, offset, end = 1, _HEADER.size, _directory_bytes(count), length
    if not count:
        magic, count, size = _HEADER.unpack(bytes(file.rows(length - _HEADER.size, length)))
        if magic != _MAGIC:
            raise ValueError("it is truncated: a v2 file ends with its directory")
        start = end = length - _HEADER.size - 32 * count
        version, offset = 2, _BLOB_UNIT
    if size != length:
        state = "truncated" if length < size else "corrupt"
        raise ValueError(f"it is {state}: its header says {size} bytes, and it has {length}")
    if not 0 < count <= _MOST_BLOBS or offset > end:
        raise ValueError(f"it is corrupt: {length} bytes cannot hold {count} blobs")
    directory, blobs = bytes(file.rows(start, start + 32 * count)), {}
    for at in range(0, 16 * count, 16):
        key = directory[at : at + _KEY_BYTES].rstrip(b"\0").decode("latin-1")
        claimed, size = struct.unpack_from("<QQ", directory, 16 * count + at)
        if not (key and key.isascii() and key.isprintable()) or key in blobs:
            raise ValueError(f"it is corrupt: the key {key!a} is repeated or is not a name")
        if claimed != offset or not 0 < size <= end - offset:
            raise ValueError(
                f"it is corrupt: {key} claims {size} bytes at {claimed}, "
                f"where bytes {offset} to {end} remain"
            )
        blobs[key] = file.rows(offset, offset + size)
        offset += round_up(size, _BLOB_UNIT)
    return version, blobs


def write_blobs(path: Path, version: int, blobs: Mapping[str, Pieces]) -> None:
    """Writes the blobs in order, each a piece at a time. The file appears whole or not at all."""
    if len(longest := max(blobs, key=len)) > _KEY_BYTES:
        raise ValueError(f"the name {longest} is longer than an .sbs key's {_KEY_BYTES} bytes.")
    count, directory = len(blobs), b"".join(key.encode().ljust(_KEY_BYTES, b"\0") for key in blobs)
    with replacing(path) as staged, staged.open("wb") as file:
        file.write(bytes(_directory_bytes(count) if version == 1 else _BLOB_UNIT))
        for pieces in blobs.values():
            offset, size = file.tell(), sum(write_behind(file, piece) for piece in pieces)
            file.write(bytes(-size % _BLOB_UNIT))
            directory += struct.pack("<QQ", offset, size)
        start = _HEADER.pack(_MAGIC, count, end := file.tell()) + directory
        if version == 2:
            length = round_up(end + _directory_bytes(count), _FILE_UNIT)
            file.write((directory + _HEADER.pack(_MAGIC, count, length)).rjust(length - end, b"\0"))
            start = _HEADER.pack(_MAGIC, 0, _FILE_UNIT)
        file.seek(0)
        file.write(start)  # Last, so that an unfinished file is never valid.
