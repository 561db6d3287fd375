"""`fxlathe.save`: writes a model as a checkpoint, whole or not at all."""

import json
import os
import shutil
import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.checkpoints import hugging_face, sentence_models
from fxlathe.checkpoints.atomic import replacing
from fxlathe.checkpoints.holders import Place, places_of, with_extra_state
from fxlathe.checkpoints.loading import skeleton_of, unwrapped
from fxlathe.checkpoints.manifest import (
    MANIFEST,
    TENSORS,
    Entry,
    FileRecord,
    Manifest,
    is_checkpoint,
    read_manifest,
)
from fxlathe.checkpoints.outline import Outline, apply_settings, differences, other_code, outline_of
from fxlathe.checkpoints.restoring import misfit
from fxlathe.checkpoints.safetensors_file import TYPE_NAMES, write_tensors
from fxlathe.checkpoints.tokenizers import save_tokenizer_of
from fxlathe.compression.modules import packed_weights
from fxlathe.kernels.torch_private import address_of


def save(model: nn.Module, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
    """Writes a compressed model as a checkpoint, which appears whole or not at all.

    Args:
        model: Any module. A Hugging Face model or a SentenceTransformer takes its config along.
        folder: A new or empty folder, or an earlier checkpoint. Anything else is left alone.
        tokenizer: A tokenizer or processor to store. By default, the one from where a Hugging
            Face model was loaded.
    """
    model = unwrapped(model, "save")
    write_checkpoint(model, Path(folder), tokenizer)
    if not packed_weights(model):
        warnings.warn(
            f"{folder} holds dense weights only. Call fxlathe.compress before saving: "
            "compiling with weights= leaves the model's own parameters as they are.",
            stacklevel=2,
        )


def write_checkpoint(
    model: nn.Module, folder: Path, tokenizer: Any = None, origin: Path | None = None
) -> None:
    """`origin` is the folder that a model of transformers was loaded from, if that is known."""
    check_replaceable(folder)
    entries, tensors = _collect(model)
    extra_state = {name: _as_json(name, module) for name, module in with_extra_state(model).items()}
    with replacing(folder) as staged:
        staged.mkdir()
        description = _describe(model, staged, tokenizer, origin)
        outline = outline_of(model)
        if description["library"]:
            outline = _changes(outline, skeleton_of(staged, description), entries, tensors)
        if outline:
            description["outline"] = dict(sorted(outline.items()))
        paths = sorted(path for path in staged.rglob("*") if path.is_file())
        files = {path.relative_to(staged).as_posix(): FileRecord.of(path) for path in paths}
        files[TENSORS] = write_tensors(staged / TENSORS, tensors)
        manifest = Manifest(description, list(entries.values()), extra_state, files)
        # Again, since the folder may have appeared or changed while the tensors were made.
        if earlier := check_replaceable(folder):
            _keep_other_files(folder, staged, [MANIFEST, *earlier.files, *files])
        (staged / MANIFEST).write_text(manifest.to_text())


def _describe(
    model: nn.Module, folder: Path, tokenizer: Any, origin: Path | None
) -> dict[str, Any]:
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


def _changes(
    outline: Outline, skeleton: nn.Module, entries: dict[str, Entry], tensors: dict[str, Tensor]
) -> Outline:
    """The settings that make `load`'s skeleton the saved model. Raises if they are not enough."""
    changes = differences(outline, skeleton)
    apply_settings(changes, skeleton)
    named = {name: entry for entry in entries.values() for name in entry.names}
    values = {name: tensors[entry.names[0]] for name, entry in named.items()}
    # The library works out its derived tensors.
    places = {n: p for n, p in places_of(skeleton).items() if p.role != "derived" or n in named}
    if problem := other_code(outline, skeleton, paths=True) or misfit(places, named, values):
        raise ValueError(
            f"cannot save the model, because its config would build another one: {problem}. Make "
            "that change after loading, or put it in the config. Or save nn.Sequential(model), "
            "and load that with model=."
        )
    return changes


def check_replaceable(folder: Path) -> Manifest | None:
    """Raises unless a checkpoint may go there. Returns the manifest of the one there now."""
    nearest = next(filter(Path.exists, folder.resolve().parents), folder)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise PermissionError(f"cannot write {folder}: {nearest} is not a writable folder.")
    if folder.is_dir() and folder.samefile(os.curdir):
        raise ValueError(
            f"cannot write {folder}: it is the current folder, and a checkpoint replaces its "
            "folder whole. Give a new name inside it, or run from outside it."
        )
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return None
    advice = "so it is not overwritten. Choose another name, or remove it first."
    if not is_checkpoint(folder):
        raise FileExistsError(f"{folder} exists and is not an fxlathe checkpoint, {advice}")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} is read-only, {advice}")
    try:
        return read_manifest(folder)
    except ValueError as error:
        raise FileExistsError(f"{error} {folder} may hold anything, {advice}") from None


def _keep_other_files(folder: Path, staged: Path, replaced: list[str]) -> None:
    """Carries over what the user added to the earlier checkpoint, such as a README or .git."""
    ours = {folder / name for name in replaced}

    def skipped(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name) in ours]

    shutil.copytree(
        folder,
        staged,
        symlinks=True,
        ignore=skipped,
        copy_function=_link_or_copy,
        dirs_exist_ok=True,
    )


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _collect(model: nn.Module) -> tuple[dict[str, Entry], dict[str, Tensor]]:
    """The entries and their tensors, each under its first name."""
    packed, places = packed_weights(model), places_of(model)
    tied: dict[Hashable, list[str]] = {}
    for name, place in places.items():
        if place.tensor is not None and _is_storable(name, place, place.tensor):
            tied.setdefault((place.role, _identity(place.tensor)), []).append(name)
    entries, tensors = {}, {}
    for names in map(tuple, tied.values()):
        name = names[0]
        module, local, role, tensor = places[name]
        assert tensor is not None
        entries[name], tensors[name] = Entry(names, role), tensor
        if weight := packed.get(name):
            dtype = getattr(module, f"{local}_dtype")
            entries[name] = Entry(names, role, weight.layout, weight.transposed, dtype)
    return entries, tensors


def _is_storable(name: str, place: Place, tensor: Tensor) -> bool:
    problem = None
    if type(tensor) not in (Tensor, nn.Parameter):
        problem = f"is a {type(tensor).__name__}, not a plain tensor"
    elif tensor.dtype not in TYPE_NAMES or tensor.layout != torch.strided:
        problem = f"is {tensor.dtype} and {tensor.layout}, which safetensors cannot hold"
    elif tensor.is_meta:
        problem = "is on the meta device, so it has no values"
    # The model's constructor makes a derived tensor again, and `load` checks that it did.
    if problem and place.role != "derived":
        raise ValueError(f"cannot save the model: {name} {problem}.")
    return problem is None


def _identity(tensor: Tensor) -> Hashable:
    if tensor.numel() == 0:
        return id(tensor)
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return tensor.device, address_of(tensor), view


def _as_json(name: str, module: nn.Module) -> Any:
    state = module.get_extra_state()
    try:
        if json.loads(json.dumps(state, allow_nan=False)) == state:
            return state
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"cannot save the model: the extra state of {name or 'its root'} is not plain JSON, and a "
        "checkpoint holds no pickle. Keep tensors in buffers."
    )
