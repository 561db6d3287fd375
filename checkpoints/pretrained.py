"""Gives weights to the model that `from_pretrained` has built, perhaps for another task."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from fxlathe.checkpoints import hugging_face
from fxlathe.checkpoints.filling import check_loaded, fill, is_in_body, is_of_a_layer, lazy_tensors
from fxlathe.checkpoints.loading import restore
from fxlathe.checkpoints.manifest import Entry
from fxlathe.checkpoints.reading import Checkpoint
from fxlathe.checkpoints.safetensors_file import stored_tensors
from fxlathe.checkpoints.state import Attribute, attributes_of
from fxlathe.compression.packed import PackedWeight

_DEEPEST_PART = 3


@torch.inference_mode(False)
def fill_from_dense(model: Any, files: list[Path], conversions: Any) -> list[str]:
    """Lazily. Returns the parameters of a new head, which are random."""
    from transformers.modeling_utils import load_state_dict

    tensors: dict[str, torch.Tensor] = {}
    for file in files:
        is_pickle = file.suffix != ".safetensors"
        tensors |= load_state_dict(file) if is_pickle else lazy_tensors(stored_tensors(file))
    loading = fill(model, tensors, conversions, any_head=True)
    new = {name for name in loading["missing_keys"] if not is_in_body(model, name)}
    loading["missing_keys"] -= new
    check_loaded(model, model.name_or_path, loading, is_quantised=True)
    return [name for name, _ in model.named_parameters() if name in new]


@torch.inference_mode(False)
def fill_from_checkpoint(model: Any, folder: Path, *, keeps_attention: bool) -> None:
    checkpoint, own = Checkpoint(folder, tensors_only=True), attributes_of(model)
    saved = checkpoint.manifest.model
    if not keeps_attention and saved.get("attention"):
        model.set_attn_implementation(saved["attention"])
    checkpoint.rename(_names_in(model, checkpoint, own))
    hugging_face.follow_config(model, checkpoint)
    _cast(checkpoint, own, model.config.dtype)
    _add_heads(model, checkpoint)
    restore(model, checkpoint)


def _prefixes(names: Iterable[str]) -> set[str]:
    paths = {tuple(name.split(".")[:-1]) for name in names}
    heads = {path[:depth] for path in paths for depth in range(_DEEPEST_PART + 1)}
    return {"".join(f"{part}." for part in head) for head in heads}


def _shared_part(saved: list[str], own: Iterable[str]) -> tuple[str, str]:
    """The names, in the checkpoint and in the model, of the module that has most in common."""

    def inside(names: Iterable[str]) -> dict[str, set[str]]:
        prefixes = (each for each in _prefixes(names) if not any(map(str.isdigit, each.split("."))))
        return {p: {n.removeprefix(p) for n in names if n.startswith(p)} for p in prefixes}

    theirs, ours = inside(saved), inside(own)
    counts = {(a, b): len(theirs[a] & ours[b]) for a, b in itertools.product(theirs, ours)}
    most = max(counts.values())
    best = [pair for pair, count in counts.items() if count == most]
    first, *others = sorted(best, key=lambda pair: (len(pair[0]), len(pair[1])))
    if rivals := [a for a, _ in others if not a.startswith(first[0])]:
        raise ValueError(f"the model fits both {first[0]}* and {rivals[0]}*. Load the saved class.")
    return first


def _names_in(
    model: Any, checkpoint: Checkpoint, own: Mapping[str, Attribute]
) -> Callable[[str], str | None]:
    """Gives the model's name for one of the checkpoint's, or None for a part that it has not."""
    outer = checkpoint.manifest.model.get("prefix", "")
    inner = [name.removeprefix(outer) for name in checkpoint.entries if name.startswith(outer)]
    theirs, ours = _shared_part(inner, own)
    modules = dict(model.named_modules(remove_duplicate=False)).keys() | {"config"}

    def renamed(name: str) -> str | None:
        if not name.startswith(outer):
            return None
        if is_shared := (name := name.removeprefix(outer)).startswith(theirs):
            name = name if name.startswith("config.") else ours + name.removeprefix(theirs)
        elif ours and name.startswith(ours):  # Such as a tower beside the shared part.
            return None
        owner = name.rpartition(".")[0].removesuffix(".config")
        return (
            name if owner in modules or (is_shared and is_of_a_layer(model, name, True)) else None
        )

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

    def is_lacking(name: str, tensor: torch.Tensor) -> bool:
        if name not in entries or is_in_body(model, name):
            return name not in entries
        entry = entries[name]
        stored = entry.layout and PackedWeight(entry.layout, tensors[name], entry.transposed)
        return not (stored.fits(tensor.shape) if stored else tensors[name].shape == tensor.shape)

    lacking = {
        name: each.module
        for name, each in attributes_of(model).items()
        if each.tensor is not None and each.role != "derived" and is_lacking(name, each.tensor)
    }
    if not lacking or any(is_in_body(model, name) for name in lacking):
        return  # `restore` says what is missing.
    for module in lacking.values():
        vars(module.to_empty(device="cpu", recurse=False)).pop("_is_hf_initialized", None)
    model.initialize_weights()
    for name, (_, _, role, tensor) in attributes_of(model).items():
        if name in lacking and tensor is not None:
            entries[name], tensors[name] = Entry((name,), role), tensor.detach()
    warnings.warn(
        f"{checkpoint.folder} has no {', '.join(lacking)} of this size, so they are random. Train "
        f"them before you use this {type(model).__name__}.",
        stacklevel=2,
    )
