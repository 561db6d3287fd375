"""Opens a checkpoint and checks it. It builds no model, and imports no model library.

SHA-256 takes several times as long as the reading. So a large file that has passed is noted in the
cache, with its change time and a quick hash of each piece. While those stay the same, it is not
checked again: any write moves the time, and decay on the disk moves a hash.
"""

import contextlib
import functools
import hashlib
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from fxlathe.checkpoints.files import SAFETENSORS, cache_folder, check_file, is_sbs, kind_of
from fxlathe.checkpoints.manifest import MANIFEST, TENSORS, is_checkpoint, read_manifest
from fxlathe.checkpoints.safetensors_file import stored_tensors
from fxlathe.kernels.memory import empty_in_large_pages, memory_of

# People edit these by hand, and no tensor follows from them.
_EDITABLE = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")
_PIECE_BYTES = 1 << 21
_PIECES_A_READ = 32  # Each read waits for the GIL, which a busy thread gives up only every 5 ms.
_NOTED_FROM_BYTES = 1 << 25


class Checkpoint:
    """A checkpoint whose files are as they were written. The keywords are `fxlathe.load`'s.

    It starts to read in the background, since fresh memory is slow to get in a virtual machine.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, verify: bool | None = None, mmap: bool = False
    ) -> None:
        self.folder, self._verify, self._mmap = Path(folder), verify is not False, mmap
        _check_folder(self.folder)
        self.manifest = read_manifest(self.folder)
        self.entries = self.manifest.entries
        for name in self.manifest.files if self._verify else ():
            if name != TENSORS:
                self.check(name, may_differ=verify is None and Path(name).name in _EDITABLE)
        self._path = self.folder / TENSORS
        self._start_reading()

    def is_intact(self, name: str) -> bool:
        if name not in self.manifest.files or not (self.folder / name).is_file():
            return False
        data = (self.folder / name).read_bytes()
        spellings = data, data.replace(b"\r\n", b"\n")  # Git may have changed the line endings.
        wanted = self.manifest.files[name]["sha256"]
        return any(hashlib.sha256(each).hexdigest() == wanted for each in spellings)

    def check(self, name: str, *, may_differ: bool = False) -> None:
        """Raises unless one of the small files is there, and as it was."""
        if not (path := self.folder / name).is_file():
            raise ValueError(f"{path} is missing, so the checkpoint is incomplete.")
        if may_differ or self.is_intact(name):
            return
        advice = "To keep an edit, load with verify=False and save again."
        if path.name == "config.json":
            advice = (
                "The stored tensors follow from it as it was, so undo the edit. To keep it, give "
                "fxlathe.load verify=False and a model= that was built with it, and save that."
            )
        raise ValueError(f"{path} is corrupt or was edited: its checksum does not match. {advice}")

    def _start_reading(self) -> None:
        check_file(self._path, SAFETENSORS, own_kind=SAFETENSORS)
        self._file = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        self._status = os.fstat(self._file)
        if (size := self._status.st_size) != (wanted := self.manifest.files[TENSORS]["bytes"]):
            state = "truncated" if size < wanted else "corrupt"
            raise ValueError(f"{self._path} is {state}: it has {size} bytes, not {wanted}.")
        stored = stored_tensors(self._path)
        if self._mmap:
            index = safetensors.safe_open(self._path, framework="pt")
            self._stored: dict[str, Tensor] = {name: index.get_tensor(name) for name in stored}
        else:
            self._stored = {n: empty_in_large_pages(t.shape, t.dtype) for n, t in stored.items()}
        runs = list(map(memory_of, self._stored.values()))
        self._pieces = [memoryview(os.pread(self._file, size - sum(map(len, runs)), 0))]
        for run in runs:
            self._pieces += [run[at : at + _PIECE_BYTES] for at in range(0, len(run), _PIECE_BYTES)]
        firsts = range(1, len(self._pieces), _PIECES_A_READ)
        pool = ThreadPoolExecutor(max(torch.get_num_threads() - 1, 1))
        self._reads = {first: pool.submit(self._read, first) for first in firsts}
        pool.shutdown(wait=False)

    def _read(self, first: int) -> list[int]:
        """Returns the pieces' hashes, which cost nothing while the caller is busy anyway."""
        pieces = self._pieces[first : first + _PIECES_A_READ]
        offset = sum(map(len, self._pieces[:first]))
        if not self._mmap and os.preadv(self._file, pieces, offset) != sum(map(len, pieces)):
            raise ValueError(f"{self._path} became shorter while it was being read.")
        return list(map(xxh3_64_intdigest, pieces)) if self._verify else []

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By each of its names. A packed weight is its uint8 data, under the parameter's name.

        They are on their way from the start, so ask for them late.
        """
        # This thread has nothing else to do, so it takes over the reads that have not begun.
        reads = reversed(self._reads.items())
        hashes = [self._read(first) if read.cancel() else read.result() for first, read in reads]
        if self._verify:
            self._check_tensor_file(hashes)
        for entry in self.entries.values():
            if (name := entry.names[0]) not in self._stored or not entry.fits(self._stored[name]):
                raise ValueError(
                    f"{self.folder} is corrupt: {name} is missing from {TENSORS}, or is not "
                    f"the {entry.layout or entry.role} that the manifest says."
                )
        return {name: self._stored[entry.names[0]] for name, entry in self.entries.items()}

    def _check_tensor_file(self, hashes: list[list[int]]) -> None:
        key = hashlib.sha256(os.fsencode(self._path.resolve())).hexdigest()
        note, wanted = cache_folder() / "verified" / key, self.manifest.files[TENSORS]["sha256"]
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


def _check_folder(folder: Path) -> None:
    if not folder.exists():
        raise FileNotFoundError(f"there is no folder {folder}.")
    if folder.is_file():
        kind = kind_of(folder) or "a file"
        advice = " fxlathe.compression.gemma_cpp.to_hf opens it." if is_sbs(folder) else ""
        raise ValueError(f"{folder} is {kind}, not a checkpoint's folder.{advice}")
    if not is_checkpoint(folder):
        dense = (folder / "config.json").exists() and not (folder / TENSORS).exists()
        advice = " `fxlathe compress` makes one from a Hugging Face model." if dense else ""
        raise ValueError(f"{folder} is not an fxlathe checkpoint: it has no {MANIFEST}.{advice}")
