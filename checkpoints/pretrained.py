"""Puts a checkpoint into the model that `from_pretrained` has built, perhaps for another task."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fxlathe.checkpoints import hugging_face
from fxlathe.checkpoints.loading import restore
from fxlathe.checkpoints.manifest import Entry, read_index
from fxlathe.checkpoints.reading import Checkpoint
from fxlathe.checkpoints.state import Attribute, attributes_of


@torch.inference_mode(False)
def fill_from_checkpoint(model: Any, folder: Path, *, keeps_attention: bool) -> None:
    checkpoint, own = Checkpoint(folder, manifest=read_index(folder)), attributes_of(model)
    saved = checkpoint.manifest.model
    if not keeps_attention and saved.get("attention"):
        model.set_attn_implementation(saved["attention"])
    checkpoint.rename(_names_in(model, checkpoint, own))
    hugging_face.follow_config(model, checkpoint)
    _cast(checkpoint, own, model.config.dtype)
    _add_heads(model, checkpoint)
    restore(model, checkpoint)


def _is_in_body(model: Any, name: str) -> bool:
    """Whether every task's class has it."""
    inside = model.base_model is model or name.startswith(f"{model.base_model_prefix}.")
    return inside and "pooler." not in name


def _names_in(model: Any, checkpoint: Checkpoint, own: Mapping[str, Attribute]) -> Any:
    """Gives the model's name for one of the checkpoint's, or None for another task's head."""
    outer, base = checkpoint.manifest.model.get("prefix", ""), f"{model.base_model_prefix}."
    inner = [name.removeprefix(outer) for name in checkpoint.entries if name.startswith(outer)]
    had, has = any(name.startswith(base) for name in inner), model.base_model is not model

    def renamed(name: str) -> str | None:
        if not name.startswith(outer):
            return None
        if (name := name.removeprefix(outer)).startswith("config."):
            return name
        if had and not has:
            name = name.removeprefix(base) if name.startswith(base) else ""
        elif has and not had:
            name = base + name
        is_head = name in {""} or not _is_in_body(model, name)
        owners = (each.rpartition(".")[0] for each in own)
        return None if is_head and name.rpartition(".")[0] not in owners else name or None

    return renamed


def _cast(checkpoint: Checkpoint, own: Mapping[str, Attribute], dtype: torch.dtype) -> None:
    """For a `dtype` other than the saved one. The model keeps some tensors in float32."""
    if str(dtype).removeprefix("torch.") == checkpoint.manifest.model.get("dtype"):
        return
    for name, entry in checkpoint.entries.items():
        wanted, stored = own[name].tensor if name in own else None, checkpoint.tensors[name]
        if wanted is not None and entry.layout:
            checkpoint.entries[name] = entry._replace(dtype=wanted.dtype)
        elif wanted is not None and stored.is_floating_point():
            checkpoint.tensors[name] = stored.to(wanted.dtype)


def _add_heads(model: Any, checkpoint: Checkpoint) -> None:
    """A head for another task starts out random, as it does in transformers."""
    entries, tensors = checkpoint.entries, checkpoint.tensors
    for target, source in model.all_tied_weights_keys.items():
        if target not in entries and source in entries:
            entries[target], tensors[target] = entries[source], tensors[source]
    lacking = {
        name: each.module
        for name, each in attributes_of(model).items()
        if each.tensor is not None and each.role != "derived" and name not in entries
    }
    if not lacking or any(_is_in_body(model, name) for name in lacking):
        return  # `restore` says what is missing.
    for module in lacking.values():
        vars(module.to_empty(device="cpu", recurse=False)).pop("_is_hf_initialized", None)
    model.initialize_weights()
    for name, (_, _, role, tensor) in attributes_of(model).items():
        if name in lacking and tensor is not None:
            entries[name], tensors[name] = Entry((name,), role), tensor.detach()
    warnings.warn(
        f"{checkpoint.folder} has no {', '.join(lacking)}, so they are random. Train them before "
        f"you use this {type(model).__name__}.",
        stacklevel=2,
    )
