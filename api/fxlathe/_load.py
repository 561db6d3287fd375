"""`fxlathe.load` and `load_tokenizer`."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxlathe.checkpoints import hub, loading
from fxlathe.checkpoints.opening import find, tokenizer_in
from fxlathe.checkpoints.quantised.importing import import_model, is_foreign
from fxlathe.compression.lazy import read_all
from fxlathe.generation import stock
from fxlathe.kernels import gpu


def load(
    folder: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    verify: bool | None = None,
    mmap: bool = False,
    revision: str | None = None,
    device: torch.device | str | int | None = None,
) -> Any:
    """The model of a checkpoint, in eval mode.

    Args:
        folder: What `save` or `fxlathe compress` wrote, which may be read-only; a GGUF file or
            another quantiser's folder; or the name of any of those on the Hugging Face hub.
        model: A skeleton to fill in place, on the meta device too. A Hugging Face model or a
            SentenceTransformer needs none.
        verify: By default every file has to match its checksum, except the generation settings,
            the tokenizer's settings and the chat template, which may be edited. True checks those
            too, and False only a config that the model is built from.
        mmap: Whether to leave the tensors in the file, for a model that is too large for memory.
            The file must then stay as it is for as long as the model lives.
        revision: A branch, tag or commit of the hub's repository.
        device: Where the model goes, such as "cuda".
    """
    place = None if device is None else gpu.checked_device(device)
    if not is_foreign(path := find(_as_source(folder), revision)):
        with stock.suspended(model if isinstance(model, nn.Module) else nn.Module()):
            loaded = loading.load(path, model, verify=verify, mmap=mmap)
    elif model is not None or mmap or verify:
        raise ValueError(
            f"{folder} is another quantiser's, so it takes no model, mmap or verify. Load it "
            "without them, and fxlathe.save that."
        )
    else:
        read_all(loaded := import_model(path))
    if hasattr(loaded, "name_or_path") and (name := hub.repository_of(os.fspath(folder))):
        loaded.name_or_path = name  # PEFT records it as an adapter's base.
    if place is not None:
        gpu.move(loaded, place)
    stock.speed_up(loaded)
    return loaded


def load_tokenizer(folder: str | os.PathLike[str], *, revision: str | None = None) -> Any:
    """The tokenizer of whatever `load` takes, a GGUF file included."""
    return tokenizer_in(find(_as_source(folder), revision, weights=False))


def _as_source(folder: str | os.PathLike[str]) -> str | Path:
    # A bare word is a mistyped folder more often than one of the hub's oldest names.
    return folder if isinstance(folder, str) and "/" in folder else Path(folder)
