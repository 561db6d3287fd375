"""The .sbs blob store: named runs of bytes, with a directory at the start (v1) or the end (v2)."""

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from fxlathe.checkpoints.atomic import write_behind
from fxlathe.checkpoints.stored_tensor import StoredTensor

_MAGIC = b"SBS\n"
_HEADER = struct.Struct("<4sIQ")
_KEY_BYTES = 16
_BLOB_UNIT = 256
_FILE_UNIT = 65536
_MOST_BLOBS = 16383


def _round_up(value: int, unit: int) -> int:
    return value + -value % unit


def _directory_bytes(count: int) -> int:
    return _round_up(_HEADER.size + 32 * count, _BLOB_UNIT)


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
        offset += _round_up(size, _BLOB_UNIT)
    return version, blobs


class Writer:
    """Writes `count` blobs. The header goes in last, so an unfinished file is never valid."""

    def __init__(self, file: BinaryIO, version: int, count: int) -> None:
        if count > _MOST_BLOBS:
            raise ValueError(f"an .sbs file holds at most {_MOST_BLOBS} tensors, not {count}.")
        self._file, self._version, self._count = file, version, count
        self._keys, self._extents = bytearray(), bytearray()
        file.write(bytes(_directory_bytes(count) if version == 1 else _BLOB_UNIT))

    def add(self, key: str, pieces: Iterable[bytes | memoryview]) -> None:
        if len(key) > _KEY_BYTES:
            raise ValueError(f"the name {key} is longer than an .sbs key's {_KEY_BYTES} bytes.")
        offset, size = self._file.tell(), sum(write_behind(self._file, piece) for piece in pieces)
        self._file.write(bytes(-size % _BLOB_UNIT))
        self._keys += key.encode().ljust(_KEY_BYTES, b"\0")
        self._extents += struct.pack("<QQ", offset, size)

    def finish(self) -> None:
        directory, end = self._keys + self._extents, self._file.tell()
        assert len(directory) == 32 * self._count, "the directory was sized for another count"
        if self._version == 1:
            start = _HEADER.pack(_MAGIC, self._count, end) + directory
        else:
            length = _round_up(end + _directory_bytes(self._count), _FILE_UNIT)
            tail = directory + _HEADER.pack(_MAGIC, self._count, length)
            self._file.write(tail.rjust(length - end, b"\0"))
            start = _HEADER.pack(_MAGIC, 0, _FILE_UNIT)
        self._file.seek(0)
        self._file.write(start)
