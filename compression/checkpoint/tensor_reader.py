"""Reads a checkpoint's tensors into the process's own memory, and checks what was read.

SHA-256 takes several times as long as the reading. So a large file that has passed is noted in the
cache, with its change time and a sum of each piece. While those stay the same, it is not hashed
again: any write moves the time, and decay on the disk moves a sum.
"""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxlathe.compression.checkpoint.manifest import FileRecord
from fxlathe.compression.checkpoint.tensor_file import TYPE_NAMES, memory_of
from fxlathe.compression.files import SAFETENSORS, cache_folder, check_file, open_safetensors

_PIECE_BYTES = 1 << 21
_NOTED_FROM_BYTES = 1 << 25
_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


def read_tensors(
    path: Path, record: FileRecord, *, verify: bool, mapped: bool
) -> dict[str, Tensor]:
    """Every tensor of the file. Unless `mapped`, no later change to the file reaches them."""
    check_file(path, SAFETENSORS, own_kind=SAFETENSORS)
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if (size := status.st_size) != record.bytes:
            state = "truncated" if size < record.bytes else "corrupt"
            raise ValueError(
                f"{path} is {state}: it has {size} bytes, and should have {record.bytes}."
            )
        index = open_safetensors(path)
        make = index.get_tensor if mapped else functools.partial(_empty, path, index)
        tensors: dict[str, Tensor] = {name: make(name) for name in index.offset_keys()}
        if mapped and not verify:
            return tensors
        # The format has no holes: the tensors follow the header and each other.
        runs = list(map(memory_of, tensors.values()))
        pieces = [memoryview(file.read(size - sum(map(len, runs))))]
        pieces += [r[at : at + _PIECE_BYTES] for r in runs for at in range(0, len(r), _PIECE_BYTES)]

        def fill(piece: memoryview, offset: int) -> int:
            if not mapped and os.preadv(file.fileno(), [piece], offset) != len(piece):
                raise ValueError(f"{path} became shorter while it was being read.")
            return _sum(piece) if verify else 0

        offsets = itertools.accumulate(map(len, pieces))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            sums = [_sum(pieces[0]), *pool.map(fill, pieces[1:], offsets)]
    if verify:
        _check(path, record, pieces, (status.st_ino, status.st_ctime_ns, sums))
    return tensors


def _empty(path: Path, index: Any, name: str) -> Tensor:
    described = index.get_slice(name)
    if (dtype := _TYPES.get(described.get_dtype())) is None:
        raise ValueError(f"{path} is corrupt: {name!r} has the type {described.get_dtype()}.")
    tensor = torch.empty(described.get_shape(), dtype=dtype, device="cpu")
    # With small pages, the faults would take longer than the reading.
    if tensor.nbytes >= _PIECE_BYTES // 4 and hasattr(mmap, "MADV_HUGEPAGE"):
        before = tensor.data_ptr() % mmap.PAGESIZE
        _madvise()(tensor.data_ptr() - before, before + tensor.nbytes, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))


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
