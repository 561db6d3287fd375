"""The files from which a library builds the model again, and the building."""

from pathlib import Path
from typing import Any

from torch import nn

from fxlathe.checkpoints import hugging_face, sentence_models
from fxlathe.checkpoints.outline import apply_settings
from fxlathe.checkpoints.reading import Checkpoint
from fxlathe.checkpoints.restoring import restore
from fxlathe.checkpoints.tokenizers import save_tokenizer_of

_BUILDERS = {
    "transformers": hugging_face.skeleton_of,
    "sentence_transformers": sentence_models.skeleton_of,
}


def describe(model: nn.Module, folder: Path, tokenizer: Any, origin: Path | None) -> dict[str, Any]:
    """Writes the model's config and tokenizer, and returns the manifest's `model`."""
    description: dict[str, Any] = {"class": type(model).__name__, "library": None}
    if sentence_models.is_one(model):
        description |= sentence_models.describe(model, folder)
    elif hugging_face.is_one(model):
        description |= hugging_face.describe(model, folder)
        if tokenizer is None:
            save_tokenizer_of(model, folder, origin)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return description


def skeleton_of(folder: Path, description: dict[str, Any]) -> nn.Module:
    """What the folder's files describe, on the meta device, for a library's own classes."""
    if (builder := _BUILDERS.get(str(description.get("library")))) is None:
        raise ValueError(
            f"{folder} holds a {description['class']}, whose code is not in the checkpoint. Pass "
            "one to fxlathe.load as model=; it may be on the meta device."
        )
    return builder(folder.absolute(), description)


def build(checkpoint: Checkpoint) -> nn.Module:
    model = skeleton_of(checkpoint.folder, checkpoint.manifest.model)
    apply_settings(checkpoint.manifest.outline, model)  # First, since one may remove a module.
    hugging_face.add_new_buffers(model, checkpoint)
    restore(model, checkpoint)
    return model


def fill(model: nn.Module, checkpoint: Checkpoint) -> None:
    saved = checkpoint.manifest.model
    if saved.get("library") == "transformers" and saved["class"] == type(model).__name__:
        hugging_face.follow_config(model, checkpoint)
    restore(model, checkpoint)
    if hugging_face.is_one(model) and not hugging_face.has_own_generation_config(model):
        hugging_face.read_generation_config(model, checkpoint.folder)
