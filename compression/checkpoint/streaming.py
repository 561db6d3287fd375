"""Compresses a Hugging Face folder into a checkpoint with one weight in memory at a time."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxlathe.compression.checkpoint import hugging_face
from fxlathe.compression.checkpoint.manifest import Entry
from fxlathe.compression.checkpoint.places import places_of
from fxlathe.compression.checkpoint.writing import write_checkpoint
from fxlathe.compression.discover import Weight, find_weights
from fxlathe.compression.hf_folder import HfFolder
from fxlathe.compression.inputs import progress
from fxlathe.compression.language_models import is_causal
from fxlathe.compression.modules import install_all
from fxlathe.compression.nearest import check_weight, chosen_layouts, pack_nearest
from fxlathe.compression.options import Options
from fxlathe.compression.packed import PackedWeight
from fxlathe.compression.skeleton import compute_buffers, import_transformers

OnPacked = Callable[[str, Tensor, PackedWeight], None]
"""Sees each weight's name, its dense values and what they became."""


class NotStreamable(Exception):
    """The folder's tensors are not simply the model's, so transformers has to load it whole."""


def stream_checkpoint(source: HfFolder, folder: Path, options: Options, on_packed: OnPacked) -> Any:
    """Writes what `compress` and `save` would, and returns the model's skeleton."""
    model = _skeleton(source)
    stored = _stored_names(model, source)
    weights = {weight.name: weight for weight in find_weights(model)}
    _check_all_found(model, list(weights.values()))
    options.check_overrides([name for name, _ in model.named_parameters(remove_duplicate=False)])
    planned = {}
    for weight, layout in chosen_layouts(list(weights.values()), options).items():
        shape = (*weight.parameter.shape[:-2], layout.nbytes)
        data = torch.empty(shape, dtype=torch.uint8, device="meta")
        planned[weight.name] = PackedWeight(layout, data, weight.transposed)
    install_all(model, planned)
    places = places_of(model)
    total = sum(weights[name].parameter.numel() for name in planned)

    def fetch(entry: Entry) -> Tensor:
        values, described = source.tensor(stored[entry.names[0]]), places[entry.names[0]].tensor
        if entry.layout is None:
            assert described is not None
            return values.to(described.dtype)
        name = next(name for name in entry.names if name in planned)
        weight = dataclasses.replace(weights[name], parameter=values)
        check_weight(weight)
        packed = pack_nearest(weight, entry.layout)
        on_packed(name, values, packed)
        bar.update(values.numel())
        return packed.data

    with progress(None, "compressing", " weights", total) as bar:
        write_checkpoint(model, folder, fetch=fetch)
    return model


def _skeleton(source: HfFolder) -> Any:
    transformers = import_transformers()
    if not hasattr(transformers, str((source.config.get("architectures") or [""])[0])):
        raise NotStreamable("its config names no class of transformers")
    with hugging_face.one_line_errors(f"cannot build the model of {source.path}"):
        config = transformers.AutoConfig.from_pretrained(source.path, trust_remote_code=False)
        floats = filter(Tensor.is_floating_point, map(source.tensor, source.shapes))
        config.dtype = config.dtype or next(floats).dtype
        model = hugging_face.skeleton_for(config)
        hugging_face.read_generation_config(model, source.path)
        compute_buffers(model)
    return model


def _stored_names(model: Any, source: HfFolder) -> dict[str, str]:
    """The folder's name for each tensor of the state dict."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    if any(getattr(rule, "operations", None) for rule in get_model_conversion_mapping(model)):
        raise NotStreamable("transformers rearranges its weights as it loads them")
    if model._keep_in_fp32_modules_strict or (
        model._keep_in_fp32_modules and model.config.dtype == torch.float16
    ):
        raise NotStreamable("transformers changes the types of some weights as it loads them")
    tied: dict[int, list[str]] = {}
    stored: dict[str, str] = {}
    state, prefix = model.state_dict(keep_vars=True), f"{model.base_model_prefix}."
    for name, tensor in state.items():
        tied.setdefault(id(tensor), []).append(name)
    for names in tied.values():
        spellings = (each for n in names for each in (n, n.removeprefix(prefix), prefix + n))
        found = [name for name in dict.fromkeys(spellings) if name in source.shapes]
        if not found or any(source.shapes[name] != state[names[0]].shape for name in found):
            raise NotStreamable(f"its files have no {names[0]} of the model's shape")
        if not all(torch.equal(source.tensor(found[0]), source.tensor(n)) for n in found[1:]):
            raise NotStreamable(f"{' and '.join(found)} are tied in its config, and differ")
        stored |= dict.fromkeys(names, found[0])
    return stored


def _check_all_found(model: Any, weights: list[Weight]) -> None:
    found = sum(weight.parameter.numel() for weight in weights)
    matrices = sum(each.numel() for each in model.parameters() if each.dim() in (2, 3))
    # `compress` would run such a causal model, which may also change its weights as it first runs.
    runs = found < matrices and is_causal(model)
    if runs or found < 0.9 * sum(parameter.numel() for parameter in model.parameters()):
        raise NotStreamable("only running it can show which of its weights are linear layers")
