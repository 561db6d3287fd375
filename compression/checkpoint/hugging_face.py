"""Saves and builds the models of transformers."""

import contextlib
import copy
import shutil
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxlathe.compression.checkpoint.places import places_of
from fxlathe.compression.checkpoint.reading import Checkpoint
from fxlathe.compression.checkpoint.restoring import restore
from fxlathe.compression.files import check_file
from fxlathe.compression.gemma_cpp._tokenizer import NoTokenizerError, load_tokenizer
from fxlathe.compression.skeleton import compute_buffers, hf_skeleton, import_transformers

TOKENIZER_FILES = (
    *("tokenizer*.json", "*.model", "*.spm", "vocab.*", "merges.txt", "bpe.codes", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "normalizer.json"),
    *("*processor_config.json", "additional_chat_templates/*.jinja"),
)
_ATTENTIONS = ("eager", "sdpa")


def is_one(model: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(model, base)


def is_stock(model: nn.Module) -> bool:
    """Whether transformers itself has the model's class."""
    name = type(model).__name__
    stock = getattr(import_transformers(), name, None)
    return stock is not None and stock.__module__ == type(model).__module__


def describe(model: Any, folder: str | Path) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = next(
        (p.dtype for p in model.parameters() if p.is_floating_point()), config.dtype
    )
    config.save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None:
        # Not save_pretrained, which refuses settings that many published models have.
        model.generation_config.to_json_file(Path(folder) / "generation_config.json")
    attention = model.config._attn_implementation
    return {
        "library": "transformers" if is_stock(model) else None,
        "attention": attention if attention in _ATTENTIONS else None,
    }


def copy_tokenizer(model: Any, folder: Path) -> None:
    """From where the model was loaded, if that is a folder, an .sbs file or the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    name = str(model.config.name_or_path)
    if Path(name).is_file() or name.endswith(".sbs"):
        return _copy_sbs_tokenizer(Path(name), folder)
    source = Path(name) if name and Path(name).is_dir() else None
    if source is None:
        with contextlib.suppress(ValueError):  # It is no hub name.
            revision = getattr(model.config, "_commit_hash", None)
            cached = try_to_load_from_cache(name, "config.json", revision=revision)
            source = Path(cached).parent if isinstance(cached, str) else None
    if source is None:
        return
    for pattern in TOKENIZER_FILES:
        for path in filter(Path.is_file, source.glob(pattern)):
            target = folder / path.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)


def _copy_sbs_tokenizer(path: Path, folder: Path) -> None:
    try:
        with one_line_errors(f"cannot load the tokenizer of {path}"):
            tokenizer = load_tokenizer(path)
    except OSError as error:
        if not isinstance(error.__cause__, NoTokenizerError):
            warnings.warn(f"the checkpoint gets no tokenizer: {error}", stacklevel=2)
    else:
        tokenizer.save_pretrained(folder)


@contextlib.contextmanager
def one_line_errors(what: str) -> Iterator[None]:
    """The hub client, configs and tokenizers each raise errors of their own, often long ones."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OSError(f"{what}: {cause}") from error


def skeleton_for(config: Any, attention: object = None) -> Any:
    """The model that a saved config names, on the meta device."""
    transformers = import_transformers()
    name = (config.architectures or [""])[0]
    model_class = getattr(transformers, name, None)
    if not (
        isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    ):
        raise ValueError(f"transformers {transformers.__version__} has no model class {name!r}")
    if attention in _ATTENTIONS:
        config._attn_implementation = attention
    return hf_skeleton(model_class, config, config.dtype or torch.float32)


def read_generation_config(model: Any, folder: Path) -> None:
    if (folder / "generation_config.json").exists():
        model.generation_config = import_transformers().GenerationConfig.from_pretrained(folder)


def build(checkpoint: Checkpoint) -> nn.Module:
    transformers, folder = import_transformers(), checkpoint.folder.absolute()
    check_file(folder / "config.json", "JSON")
    with one_line_errors(f"cannot build the model of {folder}"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = folder
        model = skeleton_for(config, checkpoint.manifest.model.get("attention"))
        read_generation_config(model, folder)
    add_new_buffers(model, checkpoint, "")
    restore(model, checkpoint)
    built: nn.Module = model
    return built


def add_new_buffers(skeleton: nn.Module, checkpoint: Checkpoint, prefix: str) -> None:
    """A later transformers may derive buffers that the saved model did not have."""
    derived = (
        n for n, p in places_of(skeleton).items() if p.role == "derived" and p.tensor is not None
    )
    if any(prefix + name not in checkpoint.entries for name in derived):
        compute_buffers(skeleton)
