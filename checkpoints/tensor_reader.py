"""Reads a checkpoint's tensors into the process's own memory, and checks what was read.

SHA-256 takes several times as long as the reading. So a large file that has passed is noted in the
cache, with its change time and a sum of each piece. While those stay the same, it is not hashed
again: any write moves the time, and decay on the disk moves a sum.
"""

import contextlib
import hashlib
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fxlathe.checkpoints import safetensors_file
from fxlathe.checkpoints.files import SAFETENSORS, cache_folder, check_file
from fxlathe.checkpoints.manifest import FileRecord
from fxlathe.kernels.memory import empty_in_large_pages, memory_of

_PIECE_BYTES = 1 << 21
_PIECES_A_READ = 32  # Each read waits for the GIL, which a busy thread gives up only every 5 ms.
_NOTED_FROM_BYTES = 1 << 25


class TensorReader:
    """Starts to read in the background, since fresh memory is slow to get in a virtual machine.

    Unless `mapped`, no later change to the file reaches the tensors.
    """

    def __init__(self, path: Path, record: FileRecord, *, mapped: bool, verify: bool) -> None:
        check_file(path, SAFETENSORS, own_kind=SAFETENSORS)
        self._path, self._record, self._file = path, record, os.open(path, os.O_RDONLY)
        self._mapped, self._verify = mapped, verify
        weakref.finalize(self, os.close, self._file)
        self._status = os.fstat(self._file)
        if (size := self._status.st_size) != record.bytes:
            state = "truncated" if size < record.bytes else "corrupt"
            raise ValueError(
                f"{path} is {state}: it has {size} bytes, and should have {record.bytes}."
            )
        stored = safetensors_file.stored_tensors(path)
        if mapped:
            index = safetensors_file.mapped(path)
            self._tensors: dict[str, Tensor] = {name: index.get_tensor(name) for name in stored}
        else:
            self._tensors = {n: empty_in_large_pages(t.shape, t.dtype) for n, t in stored.items()}
        runs = list(map(memory_of, self._tensors.values()))
        self._pieces = [memoryview(os.pread(self._file, size - sum(map(len, runs)), 0))]
        for run in runs:
            self._pieces += [run[at : at + _PIECE_BYTES] for at in range(0, len(run), _PIECE_BYTES)]
        firsts = range(1, len(self._pieces), _PIECES_A_READ)
        pool = ThreadPoolExecutor(max(torch.get_num_threads() - 1, 1))
        self._reads = {first: pool.submit(self._read, first) for first in firsts}
        pool.shutdown(wait=False)

    def _read(self, first: int) -> list[int]:
        """Returns the pieces' sums, which cost nothing while the caller is busy anyway."""
        pieces = self._pieces[first : first + _PIECES_A_READ]
        offset = sum(map(len, self._pieces[:first]))
        if not self._mapped and os.preadv(self._file, pieces, offset) != sum(map(len, pieces)):
            raise ValueError(f"{self._path} became shorter while it was being read.")
        return list(map(_sum, pieces)) if self._verify else []

    def finish(self) -> dict[str, Tensor]:
        # This thread has nothing else to do, so it takes over the reads that have not begun.
        reads = reversed(self._reads.items())
        sums = [self._read(first) if read.cancel() else read.result() for first, read in reads]
        if self._verify:
            state = self._status.st_ino, self._status.st_ctime_ns, _sum(self._pieces[0]), sums
            _check(self._path, self._record, self._pieces, state)
        return self._tensors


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
