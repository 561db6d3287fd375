"""Opens a checkpoint and checks it. It builds no model, and imports no model library."""

import functools
import hashlib
import os
from pathlib import Path

import torch
from torch import Tensor

from fxlathe.checkpoints.files import SBS, kind_of
from fxlathe.checkpoints.manifest import MANIFEST, TENSORS, Entry, is_checkpoint, read_manifest
from fxlathe.checkpoints.tensor_reader import TensorReader

# People edit these by hand, and no tensor follows from them.
_EDITABLE = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")


class Checkpoint:
    """A checkpoint whose files are as they were written. The keywords are `fxlathe.load`'s."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        verify: bool | None = None,
        mmap: bool = False,
        builds: bool = True,
    ) -> None:
        """`builds` says that a model is to be built from the config."""
        self.folder = Path(folder)
        _check_folder(self.folder)
        self.manifest = read_manifest(self.folder)
        files = dict(self.manifest.files)
        record, checks = files.pop(TENSORS), verify is not False
        for name, other in files.items():
            if checks or (builds and Path(name).name == "config.json"):
                _check_small_file(self.folder / name, other.sha256, verify)
        self.entries = {name: entry for entry in self.manifest.tensors for name in entry.names}
        self._reader = TensorReader(self.folder / TENSORS, record, mapped=mmap, verify=checks)

    def is_intact(self, name: str) -> bool:
        path, record = self.folder / name, self.manifest.files.get(name)
        return record is not None and path.is_file() and _matches(path, record.sha256)

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By each of its names. A packed weight is its uint8 data, under the parameter's name.

        They are on their way from the start, so ask for them late.
        """
        stored = self._reader.finish()
        for entry in self.manifest.tensors:
            name = entry.names[0]
            if name not in stored or not _fits(entry, stored[name]):
                raise ValueError(
                    f"{self.folder} is corrupt: {name} is missing from {TENSORS}, or is not "
                    f"the {entry.layout or entry.role} that the manifest says."
                )
        return {name: stored[entry.names[0]] for name, entry in self.entries.items()}


def _matches(path: Path, sha256: str) -> bool:
    data = path.read_bytes()
    # Git may have changed the line endings.
    return any(
        hashlib.sha256(d).hexdigest() == sha256 for d in (data, data.replace(b"\r\n", b"\n"))
    )


def _check_small_file(path: Path, sha256: str, verify: bool | None) -> None:
    if not path.is_file():
        raise ValueError(f"{path} is missing, so the checkpoint is incomplete.")
    if (verify is None and path.name in _EDITABLE) or _matches(path, sha256):
        return
    advice = "To keep an edit, load with verify=False and save again."
    if path.name == "config.json":
        advice = (
            "The stored tensors follow from it as it was, so undo the edit. To keep it, give "
            "fxlathe.load verify=False and a model= that was built with it, and save that."
        )
    raise ValueError(f"{path} is corrupt or was edited: its checksum does not match. {advice}")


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
