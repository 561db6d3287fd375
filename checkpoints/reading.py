"""Opens a checkpoint and checks it. It builds no model, and imports no model library."""

import functools
import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxlathe.checkpoints.files import is_sbs, kind_of
from fxlathe.checkpoints.manifest import (
    MANIFEST,
    TENSORS,
    Manifest,
    is_checkpoint,
    read_manifest,
)
from fxlathe.checkpoints.tensor_file import TensorFile

# People edit these by hand, and no tensor follows from them.
_EDITABLE = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")


class Checkpoint:
    """A checkpoint whose files are as they were written. The keywords are `fxlathe.load`'s.

    With `tensors_only`, or in a cache that transformers filled, no other file has to be there.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        verify: bool | None = None,
        mmap: bool = False,
        tensors_only: bool = False,
    ) -> None:
        self.folder, checks = Path(folder), verify is not False
        _check_folder(self.folder)
        self.manifest = read_manifest(self.folder)
        is_whole = not tensors_only and (verify or (self.folder / MANIFEST).exists())
        self.entries = self.manifest.entries
        files, large = self.manifest.files, self.manifest.tensor_files
        for name in files if checks and is_whole else ():
            if name not in large and not files[name].get("optional"):
                self.check(name, may_differ=verify is None and Path(name).name in _EDITABLE)
        pool = ThreadPoolExecutor(max(torch.get_num_threads() - 1, 1))
        read = functools.partial(TensorFile, pool=pool, verify=checks, mmap=mmap)
        self._files = [read(self.folder / name, files[name]) for name in large]
        pool.shutdown(wait=False)

    def is_intact(self, name: str) -> bool:
        return is_intact(self.folder, self.manifest, name)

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

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By each of its names. A packed weight is its uint8 data, under the parameter's name.

        They are on their way from the start, so ask for them late.
        """
        stored = {n: t for file in reversed(self._files) for n, t in file.tensors().items()}
        for entry in self.entries.values():
            if (name := entry.names[0]) not in stored or not entry.fits(stored[name]):
                raise ValueError(
                    f"{self.folder} is corrupt: {name} is missing from {TENSORS}, or is not "
                    f"the {entry.layout or entry.role} that the manifest says."
                )
        return {name: stored[entry.names[0]] for name, entry in self.entries.items()}

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """Of tensors, settings and extra state. What gets None is left out."""

        def renamed(values: dict[str, Any]) -> dict[str, Any]:
            return {new: value for old, value in values.items() if (new := new_name(old))}

        old = self.manifest
        self.tensors, self.entries = renamed(self.tensors), renamed(self.entries)
        model = old.model | {"flags": {}, "outline": renamed(old.outline)}
        self.manifest = Manifest(model, old.files, self.entries, renamed(old.extra_state))


def is_intact(folder: Path, manifest: Manifest, name: str) -> bool:
    if name not in manifest.files or not (folder / name).is_file():
        return False
    data = (folder / name).read_bytes()
    spellings = data, data.replace(b"\r\n", b"\n")  # Git may have changed the line endings.
    return any(
        hashlib.sha256(each).hexdigest() == manifest.files[name]["sha256"] for each in spellings
    )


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
        if dense and b'"fxlathe"' in (folder / "config.json").read_bytes():
            advice = " It is only a part of one, so download it again."
        raise ValueError(f"{folder} is not an fxlathe checkpoint: it has no {MANIFEST}.{advice}")
