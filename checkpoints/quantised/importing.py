"""Opens another quantiser's model, with each weight on its own grid where the kernels have it."""

import collections
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxlathe.checkpoints import hugging_face
from fxlathe.checkpoints.files import errors_as, read_json
from fxlathe.checkpoints.filling import check_loaded, fill, lazy_tensors
from fxlathe.checkpoints.hf_folder import quantisation_in, tensors_in
from fxlathe.checkpoints.manifest import is_checkpoint
from fxlathe.checkpoints.quantised import gguf_models, methods
from fxlathe.checkpoints.quantised.gguf_header import is_gguf
from fxlathe.compression.discover import owned_parameters
from fxlathe.compression.lazy import LazyWeight, read_all
from fxlathe.compression.modules import install_all
from fxlathe.compression.packed import PackedWeight, check_finite, pack_weight
from fxlathe.compression.profiles import measure_profiles
from fxlathe.compression.sources import View, Weight
from fxlathe.formats.grids import layout_of, pack_grid

Notes = collections.Counter[str]


def is_foreign(path: Path) -> bool:
    """Whether it is a GGUF file, or a folder that another tool has quantised."""
    if not (path / "config.json").is_file() or is_checkpoint(path):
        return is_gguf(path)
    settings = quantisation_in(path, read_json(path / "config.json"))
    return bool(settings) and settings.get("quant_method") != "fxlathe"


@torch.inference_mode(False)
def import_model(path: Path, *, keep: bool = True) -> Any:
    """Weights that were not quantised are still lazy. Without `keep`, all are."""
    with torch.device("cpu"):
        model = gguf_models.build(path) if is_gguf(path) else _from_folder(path)
        read_all(model, parameters=False)
        weights = _quantised_weights(model)
        if weights and keep:
            with errors_as(f"{path} is corrupt"):
                notes = _keep_grids(model, weights)
            notes += _convert(model, _quantised_weights(model))
            for parameter in model.parameters():  # Or `compress` would take the rest for adapters.
                parameter.requires_grad_(parameter.requires_grad and parameter.dim() < 2)
            done = ", ".join(f"{count} {what}" for what, count in notes.most_common())
            print(f"The matrices of {path.name}: {done}.", file=sys.stderr)
        elif weights:
            print(
                f"{path.name} is quantised, and rounding it again adds to its error. Leave out "
                "the format's flags to keep its values, or start from its original.",
                file=sys.stderr,
            )
    return model.eval()


def _from_folder(path: Path) -> Any:
    transformers, described = hugging_face.import_transformers(), read_json(path / "config.json")
    if (path / "adapter_config.json").exists():
        raise ValueError(
            f"{path} has an adapter beside quantised weights. Load the model without it, and then "
            "the adapter with PEFT."
        )
    with errors_as(f"cannot read {path}"):
        settings = quantisation_in(path, described)
        decode = methods.reader_for(settings)
    with hugging_face.one_line_errors(f"cannot load the model {path}"):
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        config.name_or_path = path
        if not hasattr(transformers, (config.architectures or [""])[0]):  # As LLaMAForCausalLM.
            config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
        model = hugging_face.skeleton_for(config)
    stored = tensors_in(path, described)
    with errors_as(f"cannot read {path}"):
        tensors = methods.decoded(decode, stored, settings, model)
    with hugging_face.one_line_errors(f"cannot load the model {path}"):
        loading = fill(model, lazy_tensors(stored) | tensors)
    # GPTQ's reader leaves out every bias of zeros.
    for name in [name for name in loading["missing_keys"] if name.endswith(".bias")]:
        weight = model.get_submodule(name.removesuffix(".bias")).weight
        if isinstance(weight, LazyWeight) and _kinds(weight).startswith("GPTQ"):
            model.get_parameter(name).detach().zero_()
            loading["missing_keys"].remove(name)
    check_loaded(model, str(path), loading, is_quantised=True)
    hugging_face.read_generation_config(model, path)
    return model


def _quantised_weights(model: nn.Module) -> dict[str, LazyWeight]:
    found = {id(p): (name, p) for name, _, _, p in reversed([*owned_parameters(model)])}
    return {
        name: weight
        for name, weight in found.values()
        if isinstance(weight, LazyWeight) and any(each.kind for each in weight.sources.values())
    }


def _kinds(weight: LazyWeight) -> str:
    return "+".join(sorted({each.kind or "dense" for each in weight.sources.values()}))


def _keep_grids(model: nn.Module, weights: dict[str, LazyWeight]) -> Notes:
    packed, notes = {}, Notes()
    for name, weight in weights.items():
        with errors_as(name):
            if not (grids := weight.grids()) or (layout := layout_of(grids)) is None:
                continue
            data = [pack_grid(grid, layout) for grid in grids]
        whole = torch.stack(data) if weight.dim() == 3 else data[0]
        packed[name] = PackedWeight(layout, whole, transposed=weight.axis < weight.dim() - 1)
        is_exact = all(each.is_exact for each in weight.sources.values())
        notes[f"{_kinds(weight)} kept {'exactly' if is_exact else 'with 16-bit scales'}"] += 1
    install_all(model, packed)
    return notes


def _convert(model: nn.Module, weights: dict[str, LazyWeight]) -> Notes:
    packed, notes = {}, Notes()
    profiles = measure_profiles(model) if weights else {}
    for name, lazy in weights.items():
        check_finite(lazy, name)
        profile, owner = profiles.get(id(lazy)), model.get_submodule(name.rpartition(".")[0])
        is_transposed = getattr(owner, "is_transposed", hasattr(owner, "nf"))
        weight = Weight([name], lazy, profile.form if profile else View(transposed=is_transposed))
        # Its error is far below that of any source of so many bits.
        format = "int6" if max(each.bits for each in lazy.sources.values()) < 4 else "int8"
        values = profile.values if profile else None
        packed[name] = pack_weight(weight, weight.layout(format), values)
        notes[f"{_kinds(lazy)} converted to {format}"] += 1
    install_all(model, packed)
    return notes
