"""Saves and builds the models of transformers, which is optional."""

import contextlib
import copy
import importlib.util
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxlathe.checkpoints.files import check_file, read_json
from fxlathe.checkpoints.reading import Checkpoint
from fxlathe.checkpoints.state import attributes_of

_ATTENTIONS = ("eager", "sdpa")
# transformers passes over a quantizer that it does not know. But it refuses such a name for the
# weights' file, and quotes it. fxlathe's quantizer puts the real one in its place.
_MARKS = {
    "quantization_config": {"quant_method": "fxlathe"},
    "transformers_weights": "This model is compressed with fxlathe. Install fxlathe, and import it "
    "before you load the model.",
}


def import_transformers() -> Any:
    """The `transformers` module, or an error that says what to install."""
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("this needs transformers, of the hf extra: pip install transformers")
    return importlib.import_module("transformers")


def is_one(model: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(model, base)


def is_stock(model: nn.Module) -> bool:
    """Whether transformers itself has the model's class."""
    stock = getattr(import_transformers(), type(model).__name__, None)
    return stock is not None and stock.__module__ == type(model).__module__


def describe(model: Any, folder: str | Path) -> dict[str, Any]:
    config = unmark(copy.deepcopy(model.config))
    config.architectures = [type(model).__name__]
    config.dtype = next(
        (p.dtype for p in model.parameters() if p.is_floating_point()), config.dtype
    )
    config.save_pretrained(folder)
    marked = read_json(path := Path(folder, "config.json")) | _MARKS
    path.write_bytes(json.dumps(marked, indent=2, sort_keys=True).encode() + b"\n")
    if getattr(model, "generation_config", None) is not None:
        # Not save_pretrained, which refuses settings that many published models have.
        model.generation_config.to_json_file(Path(folder) / "generation_config.json")
    attention = model.config._attn_implementation
    function = import_transformers().AttentionInterface().get(attention)
    if is_stock(model) and function and not function.__module__.startswith("transformers."):
        raise ValueError(
            f"cannot save the model: its attention is {attention!r}, whose code a checkpoint "
            "cannot hold. Save it with eager or sdpa, and set that again after loading."
        )
    return {
        "library": "transformers" if is_stock(model) else None,
        "attention": attention if attention in _ATTENTIONS else None,
        "dtype": str(config.dtype).removeprefix("torch."),
    }


def unmark(config: Any) -> Any:
    """Takes out what says how a folder's weights are stored, and returns the config."""
    for each in (config, getattr(config, "text_config", None) or config):
        for name in (*_MARKS, "compression_config"):
            vars(each).pop(name, None)
    return config


@contextlib.contextmanager
def one_line_errors(what: str) -> Iterator[None]:
    """The hub client, configs and tokenizers each raise errors of their own, often long ones."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OSError(f"{what}: {cause}") from error


def skeleton_for(config: Any) -> Any:
    """The model that a config names, on the meta device, with its weights tied."""
    transformers, name = import_transformers(), (config.architectures or [""])[0]
    model_class = getattr(transformers, name, None)
    if transformers.PreTrainedModel not in getattr(model_class, "__mro__", ()):
        raise ValueError(f"transformers {transformers.__version__} has no model class {name!r}")
    return on_meta(model_class, unmark(config), config.dtype or torch.float32)


def on_meta(model_class: Any, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    with torch.device("meta"):
        return model_class._from_config(config, dtype=dtype)


def compute_buffers(skeleton: Any) -> Any:
    """Gives a skeleton the buffers that follow from its config, as loading does, and returns it."""
    for module in skeleton.modules():
        vars(module).pop("_is_hf_initialized", None)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    skeleton.initialize_weights()
    return skeleton


def skeleton_of(folder: Path, description: dict[str, Any]) -> Any:
    transformers = import_transformers()
    check_file(folder / "config.json", "JSON")
    with one_line_errors(f"cannot build the model of {folder}"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = folder
        if description.get("attention") in _ATTENTIONS:
            config._attn_implementation = description["attention"]
        model = skeleton_for(config)
    read_generation_config(model, folder)
    return model


def read_generation_config(model: Any, folder: Path) -> None:
    if (folder / "generation_config.json").exists():
        with one_line_errors(f"cannot read the generation settings of {folder}"):
            model.generation_config = import_transformers().GenerationConfig.from_pretrained(folder)


def has_default_generation_config(model: Any) -> bool:
    """Whether it is a model of transformers with no settings beyond those of its config."""
    own = getattr(model, "generation_config", None)
    return is_one(model) and (
        own is None or own == import_transformers().GenerationConfig.from_model_config(model.config)
    )


def outermost_models(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The models of transformers in a module, by the prefixes of their tensors' names."""
    if is_one(module):
        return {prefix: module}
    inner = (outermost_models(child, f"{prefix}{name}.") for name, child in module.named_children())
    return {name: model for found in inner for name, model in found.items()}


def add_new_buffers(skeleton: nn.Module, checkpoint: Checkpoint) -> None:
    """A later transformers may derive buffers that the saved model did not have."""
    for prefix, model in outermost_models(skeleton).items():
        if any(prefix + name not in checkpoint.entries for name in _derived(model)):
            compute_buffers(model)


def follow_config(model: Any, checkpoint: Checkpoint) -> None:
    """Replaces the stored tensors that the model's own config derives otherwise, as with YaRN."""

    def derived_by(config: Any) -> dict[str, Tensor]:
        with torch.random.fork_rng(devices=()):  # The same random numbers for both.
            skeleton = compute_buffers(on_meta(type(model), config))
        return {name: tensor for name, tensor in _derived(skeleton).items() if not tensor.is_meta}

    # After an edit, the folder's config no longer says what the stored tensors were derived from.
    intact = checkpoint.is_intact("config.json")
    stored = derived_by(type(model.config).from_pretrained(checkpoint.folder)) if intact else {}
    for name, tensor in derived_by(copy.deepcopy(model.config)).items():
        differs = not intact or (name in stored and not torch.equal(tensor, stored[name]))
        if differs and name in checkpoint.tensors:
            checkpoint.tensors[name] = tensor.to(checkpoint.tensors[name].dtype)


def _derived(model: nn.Module) -> dict[str, Tensor]:
    found = attributes_of(model).items()
    return {n: a.tensor for n, a in found if a.role == "derived" and a.tensor is not None}
