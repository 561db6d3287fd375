"""Gives a skeleton of transformers its files' weights, lazily, by that library's own rules."""

import dataclasses
import math
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fxlathe.checkpoints.files import stamp
from fxlathe.checkpoints.safetensors_file import StoredTensor
from fxlathe.compression.lazy import LazyWeight, Stored
from fxlathe.kernels.torch_private import children_of


def _lazy(tensor: StoredTensor) -> Tensor:
    if len(tensor.shape) not in (2, 3) or not (tensor.dtype.is_floating_point and tensor.nbytes):
        return tensor.read()
    *outer, cols = tensor.shape
    flat = dataclasses.replace(tensor, shape=(math.prod(outer), cols))
    opened = stamp(tensor.path)

    def read(start: int, stop: int) -> Tensor:
        rows = flat.rows(start, stop).read()
        if stamp(tensor.path) != opened:  # Or the result would be a mix of two models.
            raise OSError(f"{tensor.path} changed while it was in use. Leave it, and start again.")
        return rows

    return LazyWeight.of(Stored(flat.shape[0], cols, read), tensor.dtype, outer)


def lazy_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    return {name: _lazy(tensor) for name, tensor in stored.items()}


def fill(
    model: Any, tensors: dict[str, Tensor], conversions: Any = None, *, any_head: bool = False
) -> dict[str, Any]:
    """As `from_pretrained` does once it has built the model. Returns its `loading_info`.

    With `any_head`, a tensor of another shape counts as missing.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig

    for held in (*model.modules(), *model.parameters(), *model.buffers()):
        vars(held).pop("_is_hf_initialized", None)
    dtype = model.config.dtype or torch.float32
    rules: Any = get_model_conversion_mapping(model) if conversions is None else conversions
    config = LoadStateDictConfig(
        pretrained_model_name_or_path=model.config.name_or_path,
        dtype=dtype,
        ignore_mismatched_sizes=any_head,
        dtype_plan=model._get_dtype_plan(dtype),
        weight_mapping=rules,
    )
    loading, _ = model._load_pretrained_model(model, tensors, None, config)
    report: dict[str, Any] = model._finalize_model_loading(model, config, loading).to_dict()
    report["missing_keys"] |= {name for name, *_ in report["mismatched_keys"]}
    return report


def is_in_body(model: Any, name: str) -> bool:
    """Whether every task's class has it."""
    inside = model.base_model is model or name.startswith(f"{model.base_model_prefix}.")
    return inside and "pooler." not in name


def check_loaded(
    model: Any, source: str, loading: dict[str, Any], *, is_quantised: bool = False
) -> None:
    """transformers has already left out those that it knows to be harmless."""
    # They would be random. Encoders are often saved without the pooler, which few outputs use.
    if missing := sorted(key for key in loading["missing_keys"] if "pooler." not in key):
        raise ValueError(f"{source} lacks {len(missing)} of its weights, such as {missing[0]}.")
    unused = sorted(loading["unexpected_keys"])
    if inside := [name for name in unused if is_of_a_layer(model, name, is_quantised)]:
        raise ValueError(
            f"{source} has {len(inside)} tensors in its layers that a {type(model).__name__} with "
            f"this config would not use, such as {inside[0]}. Its config.json does not "
            "describe them, or does not say how they are quantised."
        )
    if unused:
        print(
            f"A {type(model).__name__} does not use {len(unused)} of the tensors of {source}, "
            f"such as {unused[0]}.",
            file=sys.stderr,
        )


def is_of_a_layer(model: Any, name: str, is_quantised: bool) -> bool:
    """Whether an unused tensor changes what the model computes, as another task's head does not.

    That is anything beside a layer's weights, such as a scale, and any weight in a stack of layers.
    A quantiser may have put a scale anywhere in one.
    """
    for module in (model, model.base_model):
        in_stack = False
        for part in name.removeprefix(f"{model.base_model_prefix}.").split(".")[:-1]:
            if (child := children_of(module).get(part)) is None:
                break
            module, in_stack = child, in_stack or isinstance(child, torch.nn.ModuleList)
        is_leaf = not list(module.children()) and list(module.parameters())
        if is_leaf or (in_stack and (is_quantised or name.endswith(".weight"))):
            return True
    return False
