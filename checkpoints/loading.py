"""Builds a checkpoint's model, or fills the one that it is given."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxlathe.checkpoints import hugging_face, sentence_models
from fxlathe.checkpoints.outline import Outline, apply_settings, differences, other_code, outline_of
from fxlathe.checkpoints.reading import Checkpoint
from fxlathe.checkpoints.state import assign, attributes_of, misfit, with_extra_state
from fxlathe.kernels.torch_private import original_module

_LIBRARIES = {"transformers": hugging_face, "sentence_transformers": sentence_models}
_EMPTY = ("None", "()", "[]", "{}")


def load(
    folder: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    verify: bool | None = None,
    mmap: bool = False,
) -> Any:
    """The work of `fxlathe.load`."""
    with torch.inference_mode(False):  # Or the model would work only inside that mode.
        if model is None and sentence_models.saved_itself(Path(folder)):
            Checkpoint(folder, verify=verify, mmap=True)  # It checks the small files.
            return sentence_models.opened(Path(folder))
        checkpoint = Checkpoint(folder, verify=verify, mmap=mmap)
        if model is None:
            return build(checkpoint)
        skeleton, saved = unwrapped(model, "load"), checkpoint.manifest.model
        if saved.get("library") == "transformers" and saved["class"] == type(skeleton).__name__:
            hugging_face.follow_config(skeleton, checkpoint)
        for each in hugging_face.outermost_models(skeleton).values():
            hugging_face.unmark(each.config)
        restore(skeleton, checkpoint)
        if hugging_face.has_default_generation_config(skeleton):
            hugging_face.read_generation_config(skeleton, checkpoint.folder)
    return model.eval()


@torch.inference_mode(False)
def build(checkpoint: Checkpoint) -> Any:
    """The model that the checkpoint's own files describe. It shares `checkpoint.tensors`."""
    for name in checkpoint.manifest.files:
        if Path(name).name == "config.json":
            checkpoint.check(name)
    model = skeleton_of(checkpoint.folder, checkpoint.manifest.model)
    apply_settings(checkpoint.manifest.outline, model)  # First, since one may remove a module.
    hugging_face.add_new_buffers(model, checkpoint)
    restore(model, checkpoint)
    return model.eval()


def skeleton_of(folder: Path, description: dict[str, Any]) -> Any:
    """What the folder's files describe, on the meta device, for a library's own classes."""
    if (library := _LIBRARIES.get(str(description.get("library")))) is None:
        raise ValueError(
            f"{folder} holds a {description['class']}, whose code is not in the checkpoint. Pass "
            "one to fxlathe.load as model=; it may be on the meta device."
        )
    return library.skeleton_of(folder.absolute(), description)


def unwrapped(model: nn.Module, caller: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes an nn.Module as its model, not {type(model).__name__}.")
    return original_module(model)


def restore(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Changes nothing unless the model and the checkpoint fit each other."""
    saved = checkpoint.manifest
    is_whole = not saved.model.get("library") and "outline" in saved.model
    problem = misfit(attributes_of(model), saved.entries, checkpoint.tensors)
    if not problem and is_whole and (code := other_code(saved.outline, model, paths=False)):
        problem = f"in the checkpoint, {' '.join(code.split())}"
    if problem:
        raise ValueError(
            f"{checkpoint.folder} does not fit this {type(model).__name__}: {problem}. Pass model= "
            f"the architecture that was saved, a {saved.model['class']}."
        )
    assign(model, saved.entries, checkpoint.tensors)
    for name, module in with_extra_state(model).items():
        if name in saved.extra_state:
            module.set_extra_state(saved.extra_state[name])
    changed = differences(saved.outline, model) if saved.outline else {}
    apply_settings(_to_overrule(changed, model, checkpoint) if is_whole else changed, model)


def _to_overrule(changed: Outline, model: nn.Module, checkpoint: Checkpoint) -> Outline:
    """Leaves out each module that lacks a cache of the saved one's: a setting may be its length."""
    own, saved = outline_of(model), checkpoint.manifest.outline
    lacking = {name for name, text in own.items() if text in _EMPTY and name not in saved}
    lacking |= checkpoint.entries.keys() - attributes_of(model).keys()
    owners = {name.rpartition(".")[0] for name in lacking}
    taken = {name: text for name, text in changed.items() if name.rpartition(".")[0] not in owners}
    for verb, names in (("takes", taken.keys()), ("does not take", changed.keys() - taken.keys())):
        if found := sorted(names & own.keys()):
            warnings.warn(
                f"the model {verb} {len(found)} of its settings from {checkpoint.folder}, such as "
                f"{found[0]} = {changed[found[0]]}. For another value, set it after loading.",
                stacklevel=5,
            )
    return taken
