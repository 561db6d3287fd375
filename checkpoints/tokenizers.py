"""Finds the tokenizer that goes with a model of transformers, and has it save itself.

transformers records a model's repository, but not its subfolder or revision. So each one that is on
this machine is a candidate, and their weights tell them apart.
"""

import contextlib
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from fxlathe.checkpoints.files import is_sbs, read_json
from fxlathe.checkpoints.gemma_cpp.building import tokenizer_of
from fxlathe.checkpoints.hf_folder import dense_config, weights_in
from fxlathe.checkpoints.hugging_face import import_transformers, one_line_errors
from fxlathe.checkpoints.manifest import is_checkpoint
from fxlathe.checkpoints.quantised import gguf_text
from fxlathe.compression.modules import packed_weights

TOKENIZER_SIGNS = ("tokenizer*", "vocab*", "*.model", "*.spm", "tekken.json")
"""Without such a file, transformers would build a tokenizer that knows no words."""
PROCESSOR_FILES = ("*processor_config.json", "chat_template.json", "normalizer.json")
"""Copied, since a processor of pictures loads only with libraries that the model may not need, and
Whisper's tokenizer does not save its normaliser."""

_ROWS_COMPARED = 64
_COARSEST_ROUNDING = 0.3


def _files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for each in patterns for path in folder.glob(each) if path.is_file()})


def tokenizer_at(path: Path) -> Any:
    """Of a folder, an .sbs file or a GGUF file. None if it has none."""
    if is_sbs(path) or path.is_file():
        return tokenizer_of(path) if is_sbs(path) else gguf_text.tokenizer_of(path)
    if not _files(path, TOKENIZER_SIGNS):
        return None
    return import_transformers().AutoTokenizer.from_pretrained(path, trust_remote_code=False)


def save_tokenizer_of(model: Any, folder: Path, origin: Path | None) -> None:
    path = Path(name := str(model.config.name_or_path))
    source = origin or (path if is_sbs(path) or path.is_file() else _source_of(model, name))
    if source is None:
        return
    for file in _files(source, PROCESSOR_FILES):
        shutil.copyfile(file, folder / file.name)
    try:
        with one_line_errors(f"cannot load the tokenizer of {source}"):
            tokenizer = tokenizer_at(source)
    except OSError as error:
        warnings.warn(f"the checkpoint gets no tokenizer: {error}", stacklevel=4)
        return
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _source_of(model: Any, name: str) -> Path | None:
    """The folder with the tokenizer of the place that the model was loaded from."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    roots = [Path(name)] if name and Path(name).is_dir() else sorted(repository.glob("snapshots/*"))
    if len(roots) == 1 and is_checkpoint(roots[0]):
        return roots[0]
    # For each folder with a model, the nearest one that has a tokenizer.
    sources = {
        config.parent: next(
            (root / up for up in config.relative_to(root).parents if _inputs(root / up)), None
        )
        for root in roots
        for config in _files(root, ("config.json", "*/config.json", "*/*/config.json"))
        if not is_checkpoint(config.parent) and _is_a_models(config)
    } or {root: root for root in roots}
    if len(_distinct(sources.values())) > 1:
        likeness = {folder: _likeness(model, folder) for folder in sources}
        sources = {f: sources[f] for f in sources if likeness[f] == max(likeness.values())}
    # The hub's cache has only the files that were asked for, so a part of another is no rival.
    distinct = _distinct(sources.values())
    found = [each for files, each in distinct.items() if not any(files < more for more in distinct)]
    if len(found) > 1:
        raise ValueError(
            f"cannot tell which tokenizer goes with the model: {found[0]} or {found[1]}. Its "
            "config records no subfolder or revision, so pass tokenizer= to fxlathe.save."
        )
    return found[0] if found else None


def _is_a_models(config: Path) -> bool:
    try:
        return "model_type" in read_json(config)
    except (OSError, ValueError):
        return False


def _inputs(folder: Path) -> list[Path]:
    others = ("merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*")
    return _files(folder, (*TOKENIZER_SIGNS, *PROCESSOR_FILES, *others))


def _distinct(sources: Iterable[Path | None]) -> dict[frozenset[object], Path | None]:
    """One folder for each different tokenizer, by its files."""
    return {
        frozenset((p.name, p.read_bytes()) for p in (_inputs(source) if source else ())): source
        for source in dict.fromkeys(sources)
    }


def _likeness(model: Any, folder: Path) -> tuple[bool, bool]:
    """Whether the folder's weights are the model's packed ones, and whether its dense ones."""
    packed, dense, prefix = [], [], f"{model.base_model_prefix}."
    with contextlib.suppress(OSError, ValueError):  # It has none that can be compared.
        weights = weights_in(folder, dense_config(folder))
        stored = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
        samples = list(packed_weights(model))[:2]
        for name in (*dict(model.named_parameters()), *samples):
            ours, theirs = model.get_parameter(name), stored.get(name.removeprefix(prefix))
            if theirs is None or theirs.shape != ours.shape:
                continue
            if name in samples:
                rows = theirs.rows(0, _ROWS_COMPARED).read().float()
                error = (ours[:_ROWS_COMPARED].float().cpu() - rows).norm()
                packed.append(bool(error <= _COARSEST_ROUNDING * rows.norm()))
            else:
                dense.append(torch.equal(theirs.read().to(ours), ours))
    return bool(packed) and all(packed), bool(dense) and all(dense)
