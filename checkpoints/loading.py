"""`fxlathe.load`."""

import os
from typing import Any

import torch
from torch import nn

from fxlathe.checkpoints import libraries
from fxlathe.checkpoints.reading import Checkpoint
from fxlathe.kernels.torch_private import original_module


def build(checkpoint: Checkpoint) -> Any:
    """The model that the checkpoint's own files describe. It shares `checkpoint.tensors`."""
    with torch.inference_mode(False):
        return libraries.build(checkpoint).eval()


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
            return build(checkpoint)
        libraries.fill(unwrapped(model, "load"), checkpoint)
    return model.eval()


def unwrapped(model: nn.Module, caller: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes an nn.Module as its model, not {type(model).__name__}.")
    return original_module(model)
