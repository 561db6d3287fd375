"""`fxlathe.save` and `fxlathe.load`."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxlathe.checkpoints.libraries import build, fill
from fxlathe.checkpoints.reading import Checkpoint
from fxlathe.checkpoints.writing import write_checkpoint
from fxlathe.compression.modules import packed_weights
from fxlathe.kernels.torch_private import original_module


def save(model: nn.Module, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
    """Writes a compressed model as a checkpoint, which appears whole or not at all.

    Args:
        model: Any module. A Hugging Face model or a SentenceTransformer takes its config along.
        folder: A new or empty folder, or an earlier checkpoint. Anything else is left alone.
        tokenizer: A tokenizer or processor to store. By default, the one from where a Hugging
            Face model was loaded.
    """
    model = _unwrapped(model, "save")
    write_checkpoint(model, Path(folder), tokenizer)
    if not packed_weights(model):
        warnings.warn(
            f"{folder} holds dense weights only. Call fxlathe.compress before saving: "
            "compiling with weights= leaves the model's own parameters as they are.",
            stacklevel=2,
        )


def load(
    folder: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    verify: bool | None = None,
    mmap: bool = False,
) -> Any:
    """The model of a checkpoint, in eval mode.

    Args:
        folder: What `save` or `fxlathe compress` wrote. It may be read-only.
        model: A skeleton to fill in place, on the meta device too. A Hugging Face model or a
            SentenceTransformer needs none.
        verify: By default every file has to match its checksum, except the generation settings,
            the tokenizer's settings and the chat template, which may be edited. True checks those
            too, and False only a config that the model is built from.
        mmap: Whether to leave the tensors in the file, for a model that is too large for memory.
            The file must then stay as it is for as long as the model lives.
    """
    with torch.inference_mode(False):  # Or the model would work only inside that mode.
        checkpoint = Checkpoint(folder, verify=verify, mmap=mmap, builds=model is None)
        if model is None:
            return build(checkpoint).eval()
        fill(_unwrapped(model, "load"), checkpoint)
    return model.eval()


def _unwrapped(model: nn.Module, caller: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes an nn.Module as its model, not {type(model).__name__}.")
    return original_module(model)
