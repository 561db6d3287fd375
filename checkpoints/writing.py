"""`fxlathe.save`: writes a model as a checkpoint, whole or not at all."""

import contextlib
import hashlib
import json
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fxlathe.checkpoints import hugging_face, sentence_models
from fxlathe.checkpoints.atomic import replacing
from fxlathe.checkpoints.loading import skeleton_of, unwrapped
from fxlathe.checkpoints.manifest import MANIFEST, TENSORS, Entry, Manifest, read_manifest
from fxlathe.checkpoints.outline import Outline, apply_settings, differences, other_code, outline_of
from fxlathe.checkpoints.safetensors_file import write_tensors
from fxlathe.checkpoints.state import attributes_of, collect, misfit, with_extra_state
from fxlathe.checkpoints.tokenizers import save_tokenizer_of
from fxlathe.compression.modules import packed_weights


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
    entries, tensors = collect(model)
    extra_state = {name: _as_json(name, module) for name, module in with_extra_state(model).items()}
    description: dict[str, Any] = {"class": type(model).__name__, "library": None}
    with replacing(folder) as staged:
        staged.mkdir()
        if sentence_models.is_one(model):
            description |= sentence_models.describe(model, staged)
        elif hugging_face.is_one(model):
            description |= hugging_face.describe(model, staged)
            if tokenizer is None:
                save_tokenizer_of(model, staged, origin)
        if tokenizer is not None:
            tokenizer.save_pretrained(staged)
        outline = outline_of(model)
        if description["library"]:
            outline = _changes(outline, skeleton_of(staged, description), entries, tensors)
        if outline:
            description["outline"] = dict(sorted(outline.items()))
        paths = sorted(path for path in staged.rglob("*") if path.is_file())
        files = {path.relative_to(staged).as_posix(): _record(path.read_bytes()) for path in paths}
        stored = {name: tensors[name] for name, entry in entries.items() if name == entry.names[0]}
        files[TENSORS] = write_tensors(staged / TENSORS, stored)
        # Again, since the folder may have appeared or changed while the tensors were made.
        if earlier := check_replaceable(folder):
            _keep_other_files(folder, staged, [MANIFEST, *earlier.files, *files])
        (staged / MANIFEST).write_text(Manifest(description, files, entries, extra_state).to_text())


def _record(data: bytes) -> dict[str, Any]:
    return {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def _changes(
    outline: Outline, skeleton: nn.Module, entries: dict[str, Entry], tensors: dict[str, Tensor]
) -> Outline:
    """The settings that make `load`'s skeleton the saved model. Raises if they are not enough."""
    changes = differences(outline, skeleton)
    apply_settings(changes, skeleton)
    # The library works out its derived tensors.
    own = {n: a for n, a in attributes_of(skeleton).items() if a.role != "derived" or n in entries}
    if problem := other_code(outline, skeleton, paths=True) or misfit(own, entries, tensors):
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
    if not (folder / MANIFEST).is_file():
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
        folder, staged, symlinks=True, ignore=skipped, copy_function=_link, dirs_exist_ok=True
    )


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # On a file system without hard links.
        shutil.copy2(source, target)


def _as_json(name: str, module: nn.Module) -> Any:
    state = module.get_extra_state()
    with contextlib.suppress(TypeError, ValueError):
        if json.loads(json.dumps(state, allow_nan=False)) == state:
            return state
    raise ValueError(
        f"cannot save the model: the extra state of {name or 'its root'} is not plain JSON, and a "
        "checkpoint holds no pickle. Keep tensors in buffers."
    )
