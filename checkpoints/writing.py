"""`fxlathe.save`: writes a model as a checkpoint, whole or not at all."""

import contextlib
import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fxlathe.checkpoints import hugging_face, sentence_models
from fxlathe.checkpoints.atomic import replacing
from fxlathe.checkpoints.loading import skeleton_of, unwrapped
from fxlathe.checkpoints.manifest import (
    CARD,
    INDEX,
    MANIFEST,
    Entry,
    Manifest,
    read_manifest,
    tensor_file_names,
)
from fxlathe.checkpoints.outline import Outline, apply_settings, differences, other_code, outline_of
from fxlathe.checkpoints.reading import is_intact
from fxlathe.checkpoints.safetensors_file import write_tensors
from fxlathe.checkpoints.state import attributes_of, collect, misfit, with_extra_state
from fxlathe.checkpoints.tokenizers import save_tokenizer_of
from fxlathe.compression.modules import packed_weights

SHARD_BYTES = 5 * 10**9
_WAITING = ".fxlathe-new"
_DENSE_FILES = ("model*.safetensors*", "pytorch_model*.bin*")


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


def save_pretrained(model: Any, folder: str | os.PathLike[str], **given: Any) -> None:
    """What a compressed model of transformers has in place of its own. It saves no tokenizer."""
    from transformers.utils.hub import convert_file_size_to_int

    if given.get("variant") or given.get("state_dict") is not None:
        raise TypeError("a compressed model is saved whole. Leave out variant and state_dict.")
    if not given.get("is_main_process", True):
        return
    limit = convert_file_size_to_int(given.get("max_shard_size") or SHARD_BYTES)
    manifest = write_checkpoint(model, Path(folder), shard_bytes=limit, among_others=True)
    if given.get("push_to_hub"):
        from huggingface_hub import HfApi

        hub, name = HfApi(token=given.get("token")), given.get("repo_id") or Path(folder).name
        name = hub.create_repo(name, private=given.get("private"), exist_ok=True).repo_id
        commit: Any = {key: given.get(key) for key in ("commit_message", "create_pr")}
        ours = [MANIFEST, INDEX, *manifest.files]
        hub.upload_folder(repo_id=name, folder_path=Path(folder), allow_patterns=ours, **commit)


def write_checkpoint(
    model: nn.Module,
    folder: Path,
    tokenizer: Any = None,
    origin: Path | None = None,
    *,
    shard_bytes: int = SHARD_BYTES,
    among_others: bool = False,
    other_files: Mapping[str, bytes] = {},
) -> Manifest:
    """`origin` is where a model of transformers was loaded from, if that is known.

    With `among_others`, the folder may hold anything but weights, and the tokenizer is left alone.
    """
    check_replaceable(folder, among_others=among_others)
    entries, tensors = collect(model)
    extra_state = {name: _as_json(name, module) for name, module in with_extra_state(model).items()}
    description: dict[str, Any] = {"class": type(model).__name__, "library": None}
    # Others may be writing in the folder, so then it stays, and only the files are replaced.
    with replacing(folder / _WAITING if among_others else folder) as staged:
        staged.mkdir()
        if among_others and getattr(model, "is_remote_code", bool)():
            library = hugging_face.import_transformers().dynamic_module_utils
            library.custom_object_save(model, staged, config=model.config)
        if sentence_models.is_one(model):
            description |= sentence_models.describe(model, staged)
        elif hugging_face.is_one(model):
            description |= hugging_face.describe(model, staged)
            if tokenizer is None and not among_others:
                save_tokenizer_of(model, staged, origin)
        if tokenizer is not None:
            tokenizer.save_pretrained(staged)
        outline = outline_of(model)
        if description["library"]:
            outline = _changes(outline, skeleton_of(staged, description), entries, tensors)
        if outline:
            description["outline"] = dict(sorted(outline.items()))
        for name, data in other_files.items():
            (staged / name).write_bytes(data)
        paths = sorted(path for path in staged.rglob("*") if path.is_file())
        files = {path.relative_to(staged).as_posix(): _record(path.read_bytes()) for path in paths}
        files |= {name: files[name] | {"optional": True} for name in other_files}
        stored = {name: tensors[name] for name, entry in entries.items() if name == entry.names[0]}
        shards = _shards(stored, shard_bytes)
        files |= {name: write_tensors(staged / name, shard) for name, shard in shards.items()}
        manifest = Manifest(description, files, entries, extra_state)
        # Again, since the folder may have appeared or changed while the tensors were made.
        earlier = check_replaceable(folder, among_others=among_others)
        replaced = _replaced(folder, earlier, manifest, among_others)
        for name, record in earlier.files.items() if earlier else ():
            if record.get("optional") and name not in replaced:
                files.setdefault(name, record)
        if earlier and not among_others:
            _keep_other_files(folder, staged, replaced)
        _write_json(staged / MANIFEST, document := manifest.to_json())
        if (staged / "config.json").exists():
            metadata = {"total_size": sum(t.nbytes for t in stored.values()), "fxlathe": document}
            where = {name: file for file, shard in shards.items() for name in shard}
            _write_json(staged / INDEX, {"metadata": metadata, "weight_map": where})
    if among_others:
        written = sorted((folder / _WAITING).iterdir(), key=lambda path: path.name == MANIFEST)
        for path in written:
            path.replace(folder / path.name)
        for name in replaced - {path.name for path in written}:
            (folder / name).unlink(missing_ok=True)
        (folder / _WAITING).rmdir()
    return manifest


def _shards(tensors: dict[str, Tensor], limit: int) -> dict[str, dict[str, Tensor]]:
    """By the name of each file. A tensor is never cut."""
    shards, room = [dict[str, Tensor]()], limit
    for name, tensor in tensors.items():
        if tensor.nbytes > room and shards[-1]:
            shards, room = [*shards, {}], limit
        shards[-1][name], room = tensor, room - tensor.nbytes
    return dict(zip(tensor_file_names(len(shards)), shards, strict=True))


def _replaced(
    folder: Path, earlier: Manifest | None, new: Manifest, among_others: bool
) -> set[str]:
    """The folder's files that go. A card or a licence stays if someone has written in it."""
    old = earlier.files if earlier else {}
    notes = {name for name, record in (old | new.files).items() if record.get("optional")}
    names = {MANIFEST, INDEX, *new.files}
    if earlier is not None:
        names |= set(earlier.tensor_files if among_others else old)
    names -= notes
    untouched = {name for name in notes if earlier and is_intact(folder, earlier, name)}
    if CARD not in new.files:  # The licence still holds, and the card does if the weights do.
        is_same = all(old.get(name) == new.files[name] for name in new.tensor_files)
        return names if is_same else names | untouched & {CARD}
    for name in sorted(notes - untouched):
        if (folder / name).exists() and not is_intact(folder, new, name):
            warnings.warn(f"{folder / name} is yours, so it stays. Check it.", stacklevel=3)
    return names | untouched


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_bytes(json.dumps(value, indent=1).encode() + b"\n")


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


def check_replaceable(folder: Path, *, among_others: bool = False) -> Manifest | None:
    """Raises unless a checkpoint may go there. Returns the manifest of the one there now."""
    nearest = next(filter(Path.exists, folder.resolve().parents), folder)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise PermissionError(f"cannot write {folder}: {nearest} is not a writable folder.")
    if not among_others and Path.cwd().is_relative_to(folder.resolve()):
        raise ValueError(
            f"cannot write {folder}: it is the current folder, or holds it, and a checkpoint "
            "replaces its folder whole. Give a new name inside it, or run from outside it."
        )
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return None
    advice = "so it is not overwritten. Choose another name, or remove it first."
    if among_others and folder.is_dir() and not (folder / MANIFEST).exists():
        if dense := [path.name for each in _DENSE_FILES for path in folder.glob(each)]:
            raise FileExistsError(f"{folder} holds another model, in {dense[0]}, {advice}")
        return None
    if not (folder / MANIFEST).is_file():
        raise FileExistsError(f"{folder} exists and is not an fxlathe checkpoint, {advice}")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} is read-only, {advice}")
    try:
        return read_manifest(folder)
    except ValueError as error:
        raise FileExistsError(f"{error} {folder} may hold anything, {advice}") from None


def _keep_other_files(folder: Path, staged: Path, replaced: set[str]) -> None:
    """Carries over what the user added to the earlier checkpoint, such as a README or .git."""
    ours = {folder / name for name in replaced}

    def skipped(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name) in ours]

    shutil.copytree(
        folder, staged, symlinks=True, ignore=skipped, copy_function=_link, dirs_exist_ok=True
    )


def _link(source: str, target: str) -> None:
    Path(target).unlink(missing_ok=True)  # A card of ours gives way.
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
