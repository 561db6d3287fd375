"""The .sbs blob store: named runs of bytes, with a directory at the start (v1) or the end (v2)."""

import os
import struct
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

from fxlathe.checkpoints.atomic import start_writeback

_MAGIC = b"SBS\n"
_HEADER = struct.Struct("<4sIQ")
_KEY_BYTES = 16
_BLOB_UNIT = 256
_FILE_UNIT = 65536
_MOST_BLOBS = 16383
_WRITEBACK_BYTES = 64 << 20


class Extent(NamedTuple):
    offset: int
    size: int


def _round_up(value: int, unit: int) -> int:
    return value + -value % unit


def _directory_bytes(count: int) -> int:
    return _round_up(_HEADER.size + 32 * count, _BLOB_UNIT)


def read_directory(file: BinaryIO) -> tuple[int, dict[str, Extent]]:
    """The container's version and its blobs, every one of which lies inside the file."""
    length = file.seek(0, os.SEEK_END)
    if length < _BLOB_UNIT:
        raise ValueError(f"it is truncated or no .sbs file: it has only {length} bytes")
    magic, count, size = _HEADER.unpack(read_extent(file, Extent(0, _HEADER.size)))
    if magic != _MAGIC:
        raise ValueError("it does not start like an .sbs file (compress-weights converts a .bin)")
    version = 1 if count else 2
    if version == 2:
        magic, count, size = _HEADER.unpack(read_extent(file, Extent(length - 16, 16)))
        if magic != _MAGIC:
            raise ValueError("it is truncated: a v2 file ends with its directory")
    if size != length:
        state = "truncated" if length < size else "corrupt"
        raise ValueError(f"it is {state}: its header says {size} bytes, and it has {length}")
    first = _directory_bytes(count) if version == 1 else _BLOB_UNIT
    start = _HEADER.size if version == 1 else length - _HEADER.size - 32 * count
    end = length if version == 1 else start
    if not 0 < count <= _MOST_BLOBS or first > end:
        raise ValueError(f"it is corrupt: {length} bytes cannot hold {count} blobs")
    return version, _parse_entries(read_extent(file, Extent(start, 32 * count)), first, end)


def _parse_entries(directory: bytes, offset: int, end: int) -> dict[str, Extent]:
    middle = len(directory) // 2
    keys = struct.iter_unpack(f"{_KEY_BYTES}s", directory[:middle])
    blobs: dict[str, Extent] = {}
    for (padded,), pair in zip(keys, struct.iter_unpack("<QQ", directory[middle:]), strict=True):
        key, extent = padded.rstrip(b"\0").decode("latin-1"), Extent(*pair)
        if not (key and key.isascii() and key.isprintable()) or key in blobs:
            raise ValueError(f"it is corrupt: the key {key!a} is repeated or is not a name")
        if extent.offset != offset or not 0 < extent.size <= end - offset:
            raise ValueError(
                f"it is corrupt: {key} claims {extent.size} bytes at {extent.offset}, "
                f"where bytes {offset} to {end} remain"
            )
        blobs[key] = extent
        offset += _round_up(extent.size, _BLOB_UNIT)
    return blobs


def read_extent(file: BinaryIO, extent: Extent) -> bytes:
    file.seek(extent.offset)
    data = file.read(extent.size)
    if len(data) != extent.size:
        raise ValueError("it became shorter while it was being read")
    return data


class Writer:
    """Writes `count` blobs. The header goes in last, so an unfinished file is never valid."""

    def __init__(self, file: BinaryIO, version: int, count: int) -> None:
        if count > _MOST_BLOBS:
            raise ValueError(f"an .sbs file holds at most {_MOST_BLOBS} tensors, not {count}.")
        self._file, self._version, self._count = file, version, count
        self._blobs: dict[str, Extent] = {}
        self._unflushed = 0
        file.write(bytes(_directory_bytes(count) if version == 1 else _BLOB_UNIT))

    def add(self, key: str, pieces: Iterable[bytes | memoryview]) -> None:
        if len(key) > _KEY_BYTES:
            raise ValueError(
                f"the name {key} is longer than an .sbs key's {_KEY_BYTES} characters."
            )
        offset = self._file.tell()
        for piece in pieces:
            self._unflushed += self._file.write(piece)
            if self._unflushed >= _WRITEBACK_BYTES:
                start_writeback(self._file.fileno())
                self._unflushed = 0
        size = self._file.tell() - offset
        self._file.write(bytes(-size % _BLOB_UNIT))
        self._blobs[key] = Extent(offset, size)

    def finish(self) -> None:
        assert len(self._blobs) == self._count, "the directory was sized for another count"
        keys = (key.encode().ljust(_KEY_BYTES, b"\0") for key in self._blobs)
        directory = b"".join((*keys, *(struct.pack("<QQ", *e) for e in self._blobs.values())))
        end = self._file.tell()
        if self._version == 1:
            start = _HEADER.pack(_MAGIC, self._count, end) + directory
        else:
            length = _round_up(end + _directory_bytes(self._count), _FILE_UNIT)
            tail = directory + _HEADER.pack(_MAGIC, self._count, length)
            self._file.write(tail.rjust(length - end, b"\0"))
            start = _HEADER.pack(_MAGIC, 0, _FILE_UNIT)
        self._file.seek(0)
        self._file.write(start)
