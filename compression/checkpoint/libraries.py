"""The files from which a library builds the model again, and the building."""

from pathlib import Path
from typing import Any

from torch import nn

from fxlathe.compression.checkpoint import hugging_face, sentence_models
from fxlathe.compression.checkpoint.flags import flags_of
from fxlathe.compression.checkpoint.reading import Checkpoint


def describe(model: nn.Module, folder: Path, tokenizer: Any) -> dict[str, Any]:
    """Writes the model's config and tokenizer, and returns the manifest's `model`."""
    description: dict[str, Any] = {"class": type(model).__name__, "library": None}
    if flags := flags_of(model):
        description["flags"] = flags
    if sentence_models.is_one(model):
        description |= sentence_models.describe(model, folder)
    elif hugging_face.is_one(model):
        description |= hugging_face.describe(model, folder)
        if tokenizer is None:
            hugging_face.copy_tokenizer(model, folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return description


def build(checkpoint: Checkpoint) -> nn.Module:
    """The checkpoint's model with its tensors, for a library's own classes."""
    library = checkpoint.manifest.model.get("library")
    if library == "transformers":
        return hugging_face.build(checkpoint)
    if library == "sentence_transformers":
        return sentence_models.build(checkpoint)
    name = checkpoint.manifest.model["class"]
    raise ValueError(
        f"{checkpoint.folder} holds a {name}, whose code is not in the checkpoint. Pass one to "
        f"fxlathe.load as model=; it may be on the meta device."
    )
