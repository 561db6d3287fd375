"""The results of calibration's steps, in a file, so that a run that was killed can go on.

An entry is its header's length, a checksum, a header of JSON and its tensors. The checksum starts
from that of the entry before, and the first from a key for all that the results depend on. So an
entry counts only if it is whole, and follows from this model, these inputs and the same earlier
results. The first that does not is cut off with all after it, and its step is done again.
"""

import contextlib
import json
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from fxlathe.compression.spill import Kept, Region, WorkFile
from fxlathe.formats.layout import ALIGNMENT, round_up
from fxlathe.kernels.memory import memory_of

_START = struct.Struct("<QQ16s")  # The bytes of the header and of the tensors, and the checksum.
_PIECE_BYTES = 1 << 22


class Entry(NamedTuple):
    facts: Any
    """Plain JSON."""
    tensors: list[Kept]
    is_recalled: bool = False


Step = Callable[[], tuple[Any, list[Tensor]]]


class Journal:
    """Remembers nothing."""

    def entry(self, step: Step, device: torch.device) -> Entry:
        """The next step's result: recorded, or else worked out now. Its tensors are on `device`."""
        facts, tensors = step()
        return Entry(facts, [tensor.to(device).contiguous for tensor in tensors])


class _FileJournal(Journal):
    def __init__(self, source: WorkFile, key: str, folder: Path) -> None:
        self._source, self._folder = source, folder
        self._checksum, self.end = xxhash.xxh3_128_digest(key.encode()), 0

    def entry(self, step: Step, device: torch.device) -> Entry:
        is_first, found = not self.end, self._read(device)
        if is_first and found:
            print(f"resuming from {self._folder}", file=sys.stderr)
        elif is_first and self._source.file.seek(0, 2):
            print(f"starting anew: {self._folder} is of another run, or damaged", file=sys.stderr)
        if found:
            return found._replace(is_recalled=True)
        self._write(*step())
        if (found := self._read(device)) is None:
            raise OSError(f"{self._folder} does not give back what was written. Check its disk.")
        return found

    def _write(self, facts: Any, tensors: list[Tensor]) -> None:
        values = [tensor.cpu().contiguous() for tensor in tensors]
        forms = [(str(each.dtype).removeprefix("torch."), each.shape) for each in values]
        header = json.dumps([facts, forms]).encode()
        header += b" " * (-(_START.size + len(header)) % ALIGNMENT)
        pieces = [p for each in values for p in (memory_of(each), bytes(-each.nbytes % ALIGNMENT))]
        digest = xxhash.xxh3_128(self._checksum + header)
        for piece in pieces:
            digest.update(piece)
        start = _START.pack(len(header), sum(map(len, pieces)), digest.digest())
        with self._source.writing(self.end) as write:
            self._source.file.truncate()
            for piece in (start + header, *pieces):
                write(piece)

    def _read(self, device: torch.device) -> Entry | None:
        """Moves past the next entry, if it counts."""
        file = self._source.file
        left = file.seek(0, 2) - self.end - _START.size
        if left < 0:
            return None
        file.seek(self.end)
        header_bytes, tensor_bytes, checksum = _START.unpack(file.read(_START.size))
        if (total := header_bytes + tensor_bytes) > left:
            return None
        digest = xxhash.xxh3_128(self._checksum)
        for done in range(0, total, _PIECE_BYTES):
            digest.update(file.read(min(total - done, _PIECE_BYTES)))
        if digest.digest() != checksum:
            return None
        self.end = file.seek(self.end + _START.size) + header_bytes
        facts, forms = json.loads(file.read(header_bytes))
        self._checksum, tensors = checksum, list[Kept]()
        for kind, shape in forms:
            region = Region(self._source, self.end, tuple(shape), getattr(torch, kind), device)
            tensors.append(region)
            self.end += round_up(region.nbytes, ALIGNMENT)
        return Entry(facts, tensors)


@contextlib.contextmanager
def journal_in(folder: Path, key: str) -> Iterator[Journal]:
    """Its tensors can be read until the block ends. The folder stays only after an exception."""
    import filelock  # Slow to import.

    path, lock = folder / "journal", filelock.FileLock(folder / "lock", timeout=0)
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except filelock.Timeout:
            raise OSError(
                f"another process is calibrating in {folder}. Wait for it, or give another output."
            ) from None
        except (OSError, NotImplementedError):  # The file system has no locks.
            pass
        path.touch()
        source, is_done = WorkFile(path.open("r+b", buffering=0), folder), False
        try:
            yield _FileJournal(source, key, folder)
            is_done = True
        finally:
            source.close()
            if is_done or not path.stat().st_size:
                with contextlib.suppress(OSError):  # The result is safe, and this only takes room.
                    path.unlink()
                    stack.close()
                    (folder / "lock").unlink(missing_ok=True)
                    folder.rmdir()
