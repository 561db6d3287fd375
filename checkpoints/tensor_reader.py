"""Reads a checkpoint's tensors into the process's own memory, and checks what was read.

SHA-256 takes several times as long as the reading. So a large file that has passed is noted in the
cache, with its change time and a sum of each piece. While those stay the same, it is not hashed
again: any write moves the time, and decay on the disk moves a sum.
"""

import contextlib
import functools
import hashlib
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxlathe.checkpoints.files import SAFETENSORS, cache_folder, check_file, open_safetensors
from fxlathe.checkpoints.manifest import FileRecord
from fxlathe.checkpoints.tensor_file import TYPE_NAMES, memory_of
from fxlathe.kernels.memory import empty_in_large_pages

_PIECE_BYTES = 1 << 21
_PIECES_A_READ = 32  # Each read waits for the GIL, which a busy thread gives up only every 5 ms.
_NOTED_FROM_BYTES = 1 << 25
_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


class TensorReader:
    """Starts to read in the background, since fresh memory is slow to get in a virtual machine.

    Unless `mapped`, no later change to the file reaches the tensors.
    """

    def __init__(self, path: Path, record: FileRecord, *, mapped: bool) -> None:
        check_file(path, SAFETENSORS, own_kind=SAFETENSORS)
        self._path, self._record, self._file = path, record, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        self._status = os.fstat(self._file)
        if (size := self._status.st_size) != record.bytes:
            state = "truncated" if size < record.bytes else "corrupt"
            raise ValueError(
                f"{path} is {state}: it has {size} bytes, and should have {record.bytes}."
            )
        index = open_safetensors(path)
        make = index.get_tensor if mapped else functools.partial(_empty, path, index)
        self._tensors: dict[str, Tensor] = {name: make(name) for name in index.offset_keys()}
        # The format has no holes: the tensors follow the header and each other.
        runs = list(map(memory_of, self._tensors.values()))
        self._pieces = [memoryview(os.pread(self._file, size - sum(map(len, runs)), 0))]
        for run in runs:
            self._pieces += [run[at : at + _PIECE_BYTES] for at in range(0, len(run), _PIECE_BYTES)]
        self._sums: dict[int, int] = {}
        firsts = () if mapped else range(1, len(self._pieces), _PIECES_A_READ)
        pool = ThreadPoolExecutor(max(torch.get_num_threads() - 1, 1))
        self._reads = {first: pool.submit(self._read, first) for first in firsts}
        pool.shutdown(wait=False)

    def _read(self, first: int) -> None:
        pieces = self._pieces[first : first + _PIECES_A_READ]
        offset = sum(map(len, self._pieces[:first]))
        if os.preadv(self._file, pieces, offset) != sum(map(len, pieces)):
            raise ValueError(f"{self._path} became shorter while it was being read.")
        self._sums.update(enumerate(map(_sum, pieces), first))  # While the caller is busy anyway.

    def finish(self, *, verify: bool) -> dict[str, Tensor]:
        for first, read in reversed(self._reads.items()):
            if read.cancel():  # It has not begun, and this thread has nothing else to do.
                self._read(first)
            else:
                read.result()
        if verify:
            left = [at for at in range(len(self._pieces)) if at not in self._sums]
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                found = pool.map(_sum, (self._pieces[at] for at in left))
                self._sums.update(zip(left, found, strict=True))
            sums = sorted(self._sums.items())
            state = self._status.st_ino, self._status.st_ctime_ns, sums
            _check(self._path, self._record, self._pieces, state)
        return self._tensors


def _empty(path: Path, index: Any, name: str) -> Tensor:
    described = index.get_slice(name)
    if (dtype := _TYPES.get(described.get_dtype())) is None:
        raise ValueError(f"{path} is corrupt: {name!r} has the type {described.get_dtype()}.")
    return empty_in_large_pages(described.get_shape(), dtype)


def _sum(piece: memoryview) -> int:
    words = len(piece) // 8
    return int(np.frombuffer(piece, np.uint64, words).sum()) + sum(piece[8 * words :])


def _check(path: Path, record: FileRecord, pieces: list[memoryview], state: object) -> None:
    note = cache_folder() / "verified" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    passed = hashlib.sha256(repr((record, state)).encode()).digest()
    with contextlib.suppress(OSError):
        if note.read_bytes() == passed:
            return
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    if digest.hexdigest() != record.sha256:
        raise ValueError(
            f"{path} is corrupt: its checksum does not match. Copy or download it again."
        )
    with contextlib.suppress(OSError):  # Without a cache, every start hashes.
        if record.bytes >= _NOTED_FROM_BYTES:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(passed)
