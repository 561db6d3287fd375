"""Reads one of a checkpoint's files of tensors, and checks it.

SHA-256 takes several times as long as the reading. So a large file that has passed is noted in the
cache, with its change time and a quick hash of each piece. While those stay the same, it is not
checked again: any write moves the time, and decay on the disk moves a hash.
"""

import contextlib
import hashlib
import os
import threading
import weakref
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor
from xxhash import xxh3_64_intdigest

from fxlathe.checkpoints.files import SAFETENSORS, cache_folder, check_file
from fxlathe.checkpoints.safetensors_file import StoredTensor, stored_tensors
from fxlathe.kernels.memory import empty_in_large_pages, memory_of

_PIECE_BYTES = 1 << 21
_PIECES_A_READ = 32  # Each read waits for the GIL, which a busy thread gives up only every 5 ms.
_NOTED_FROM_BYTES = 1 << 25


class TensorFile:
    """It reads in the background, since fresh memory is slow to get in a virtual machine."""

    def __init__(
        self, path: Path, record: dict[str, Any], pool: Executor, *, verify: bool, mmap: bool
    ) -> None:
        self._path, self._record, self._verify, self._mmap = path, record, verify, mmap
        check_file(path, SAFETENSORS, own_kind=SAFETENSORS)
        # It stays open, so that the folder may be replaced meanwhile.
        self._file, self._turn = path.open("rb"), threading.Lock()
        weakref.finalize(self, self._file.close)
        self._status = os.fstat(self._file.fileno())
        if (size := self._status.st_size) != (wanted := record["bytes"]):
            state = "truncated" if size < wanted else "corrupt"
            raise ValueError(f"{path} is {state}: it has {size} bytes, not {wanted}.")
        stored = stored_tensors(path)
        if mmap:
            index = safetensors.safe_open(path, framework="pt")
            self._stored: dict[str, Tensor] = {name: index.get_tensor(name) for name in stored}
        else:
            self._stored = {n: empty_in_large_pages(t.shape, t.dtype) for n, t in stored.items()}
        runs = list(map(memory_of, self._stored.values()))
        self._pieces = [memoryview(bytes(StoredTensor(path, 0, (size - sum(map(len, runs)),))))]
        for run in runs:
            self._pieces += [run[at : at + _PIECE_BYTES] for at in range(0, len(run), _PIECE_BYTES)]
        firsts = range(1, len(self._pieces), _PIECES_A_READ)
        self._reads = {first: pool.submit(self._read, first) for first in firsts}

    def _read(self, first: int) -> list[int]:
        """Returns the pieces' hashes, which cost nothing while the caller is busy anyway."""
        pieces = self._pieces[first : first + _PIECES_A_READ]
        if not self._mmap and self._read_into(pieces, sum(map(len, self._pieces[:first]))):
            raise ValueError(f"{self._path} became shorter while it was being read.")
        return list(map(xxh3_64_intdigest, pieces)) if self._verify else []

    def _read_into(self, pieces: list[memoryview], offset: int) -> int:
        """Returns how many bytes were not there."""
        wanted = sum(map(len, pieces))
        if hasattr(os, "preadv"):
            return wanted - os.preadv(self._file.fileno(), pieces, offset)
        with self._turn:
            self._file.seek(offset)
            return wanted - sum(map(self._file.readinto, pieces))

    def tensors(self) -> dict[str, Tensor]:
        # This thread has nothing else to do, so it takes over the reads that have not begun.
        reads = reversed(self._reads.items())
        hashes = [self._read(first) if read.cancel() else read.result() for first, read in reads]
        if self._verify:
            self._check(hashes)
        return self._stored

    def _check(self, hashes: list[list[int]]) -> None:
        key = hashlib.sha256(os.fsencode(self._path.resolve())).hexdigest()
        note, wanted = cache_folder() / "verified" / key, self._record["sha256"]
        state = self._status.st_ino, self._status.st_ctime_ns, xxh3_64_intdigest(self._pieces[0])
        passed = repr((wanted, state, hashes)).encode()
        with contextlib.suppress(OSError):
            if note.read_bytes() == passed:
                return
        digest = hashlib.sha256()
        for piece in self._pieces:
            digest.update(piece)
        if digest.hexdigest() != wanted:
            raise ValueError(
                f"{self._path} is corrupt: its checksum does not match. Copy or download it again."
            )
        with contextlib.suppress(OSError):  # Without a cache, every start checks.
            if self._status.st_size >= _NOTED_FROM_BYTES:
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_bytes(passed)
