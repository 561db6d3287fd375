"""Opens a checkpoint and maps its tensors. It builds no model, and imports no model library."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxlathe.compression.checkpoint.manifest import (
    MANIFEST,
    TENSORS,
    Entry,
    FileRecord,
    Manifest,
    is_checkpoint,
    read_manifest,
)
from fxlathe.compression.files import SAFETENSORS, SBS, check_file, kind_of, open_safetensors


class Checkpoint:
    """A checkpoint whose tensors all have the sizes that their layouts say."""

    def __init__(self, folder: str | os.PathLike[str], *, verify: bool = False) -> None:
        self.folder = Path(folder)
        _check_folder(self.folder)
        self.manifest: Manifest = read_manifest(self.folder)
        file = self._open_tensors()
        for name, record in self.manifest.files.items() if verify else ():
            if not (self.folder / name).is_file():
                raise ValueError(f"{self.folder} is incomplete: {name} is missing.")
            if FileRecord.of(self.folder / name) != record:
                raise ValueError(
                    f"{self.folder / name} is corrupt or was edited: its checksum does not match."
                )
        self.entries: dict[str, Entry] = {}
        self.tensors: dict[str, Tensor] = {}
        """By each of its names. A packed weight is its uint8 data, under the parameter's name."""
        stored = set(file.keys())
        for entry in self.manifest.tensors:
            name = entry.names[0]
            tensor = file.get_tensor(name) if name in stored else None
            if tensor is None or not _fits(entry, tensor):
                raise ValueError(
                    f"{self.folder} is corrupt: {name} is missing from {TENSORS}, or is not "
                    f"the {entry.layout or entry.role} that the manifest says."
                )
            self.entries |= dict.fromkeys(entry.names, entry)
            self.tensors |= dict.fromkeys(entry.names, tensor)

    def _open_tensors(self) -> Any:
        path, expected = self.folder / TENSORS, self.manifest.files[TENSORS].bytes
        check_file(path, SAFETENSORS, own_kind=SAFETENSORS)
        if (size := path.stat().st_size) != expected:
            state = "truncated" if size < expected else "corrupt"
            raise ValueError(f"{path} is {state}: it has {size} bytes, and should have {expected}.")
        file = open_safetensors(path)
        _load_first_pages(path)
        return file


def _load_first_pages(path: Path) -> None:
    """The library touches each tensor that it maps, and a page fault would read far around that."""
    if not hasattr(os, "posix_fadvise"):
        return
    with contextlib.suppress(OSError), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        for tensor in header.values():
            start = file.tell() + tensor["data_offsets"][0]
            os.posix_fadvise(file.fileno(), start, 1, os.POSIX_FADV_WILLNEED)


def _fits(entry: Entry, tensor: Tensor) -> bool:
    if entry.layout is None:
        return True
    is_bytes = tensor.dtype == torch.uint8 and tensor.dim() in (1, 2)
    return is_bytes and tensor.shape[-1] == entry.layout.nbytes


def _check_folder(folder: Path) -> None:
    if not folder.exists():
        raise FileNotFoundError(f"there is no folder {folder}.")
    if folder.is_file():
        kind = kind_of(folder) or "a file"
        advice = " fxlathe.compression.gemma_cpp.to_hf opens it." if kind == SBS else ""
        raise ValueError(f"{folder} is {kind}, not a checkpoint's folder.{advice}")
    if not is_checkpoint(folder):
        dense = (folder / "config.json").exists() and not (folder / TENSORS).exists()
        advice = " `fxlathe compress` makes one from a Hugging Face model." if dense else ""
        raise ValueError(f"{folder} is not an fxlathe checkpoint: it has no {MANIFEST}.{advice}")
