"""`fxlathe.load`: builds a checkpoint's model, or fills the one that it is given."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxlathe.checkpoints import hugging_face, sentence_models
from fxlathe.checkpoints.outline import apply_settings
from fxlathe.checkpoints.reading import Checkpoint
from fxlathe.checkpoints.restoring import restore
from fxlathe.kernels.torch_private import original_module

_BUILDERS = {
    "transformers": hugging_face.skeleton_of,
    "sentence_transformers": sentence_models.skeleton_of,
}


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
        _fill(unwrapped(model, "load"), checkpoint)
    return model.eval()


@torch.inference_mode(False)
def build(checkpoint: Checkpoint) -> Any:
    """The model that the checkpoint's own files describe. It shares `checkpoint.tensors`."""
    model = skeleton_of(checkpoint.folder, checkpoint.manifest.model)
    apply_settings(checkpoint.manifest.outline, model)  # First, since one may remove a module.
    hugging_face.add_new_buffers(model, checkpoint)
    restore(model, checkpoint)
    return model.eval()


def _fill(model: nn.Module, checkpoint: Checkpoint) -> None:
    saved = checkpoint.manifest.model
    if saved.get("library") == "transformers" and saved["class"] == type(model).__name__:
        hugging_face.follow_config(model, checkpoint)
    restore(model, checkpoint)
    if hugging_face.is_one(model) and not hugging_face.has_own_generation_config(model):
        hugging_face.read_generation_config(model, checkpoint.folder)


def skeleton_of(folder: Path, description: dict[str, Any]) -> nn.Module:
    """What the folder's files describe, on the meta device, for a library's own classes."""
    if (builder := _BUILDERS.get(str(description.get("library")))) is None:
        raise ValueError(
            f"{folder} holds a {description['class']}, whose code is not in the checkpoint. Pass "
            "one to fxlathe.load as model=; it may be on the meta device."
        )
    skeleton: nn.Module = builder(folder.absolute(), description)
    return skeleton


def unwrapped(model: nn.Module, caller: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes an nn.Module as its model, not {type(model).__name__}.")
    return original_module(model)
