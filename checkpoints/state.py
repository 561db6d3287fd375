"""A model's tensors by name: finds them, collects them for a checkpoint, and puts them back."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxlathe.checkpoints.manifest import Entry
from fxlathe.checkpoints.safetensors_file import TYPE_NAMES
from fxlathe.compression.lazy import LazyWeight
from fxlathe.compression.modules import install_all, packed_weights
from fxlathe.compression.packed import PackedWeight
from fxlathe.kernels.torch_private import address_of, buffers_of, non_persistent_of, parameters_of


class Attribute(NamedTuple):
    module: nn.Module
    local: str
    """The name within the module."""
    role: str
    """One of the manifest's ROLES."""
    tensor: Tensor | None
    """For a packed weight, its data."""


def attributes_of(model: nn.Module) -> dict[str, Attribute]:
    """By full name. A tied tensor, or a module that is used twice, appears under each name."""
    packed, found = packed_weights(model), {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        dot = f"{prefix}." if prefix else ""
        for local, parameter in parameters_of(module).items():
            found[dot + local] = Attribute(module, local, "parameter", parameter)
        for local, buffer in buffers_of(module).items():
            role = "derived" if local in non_persistent_of(module) else "buffer"
            if dot + local.removesuffix("_packed") in packed:
                local, role = local.removesuffix("_packed"), "packed"
            found[dot + local] = Attribute(module, local, role, buffer)
        for local, value in vars(module).items():
            if type(value) is Tensor:
                found[dot + local] = Attribute(module, local, "derived", value)
    return found


def with_extra_state(model: nn.Module) -> dict[str, Any]:
    """The modules that add state of their own to a state dict."""
    stock = nn.Module.get_extra_state
    return {n: m for n, m in model.named_modules() if type(m).get_extra_state is not stock}


def collect(model: nn.Module) -> tuple[dict[str, Entry], dict[str, Tensor]]:
    """What a checkpoint holds of the model: the entries and the tensors, under all their names."""
    packed, attributes = packed_weights(model), attributes_of(model)
    tied: dict[Hashable, list[str]] = {}
    entries: dict[str, Entry] = {}
    tensors = {}
    for name, (_, _, role, tensor) in attributes.items():
        if tensor is None:
            continue
        if not (problem := _why_unstorable(tensor)):
            tied.setdefault((role, _identity(tensor)), []).append(name)
            tensors[name] = tensor
        elif role != "derived":  # The constructor makes those again, and `load` checks that it did.
            raise ValueError(f"cannot save the model: {name} {problem}.")
    for names in map(tuple, tied.values()):
        module, local, role, _ = attributes[names[0]]
        entry = Entry(names, role)
        if weight := packed.get(names[0]):
            dtype = getattr(module, f"{local}_dtype")
            entry = Entry(names, role, weight.layout, weight.transposed, dtype)
        entries |= dict.fromkeys(names, entry)
    return entries, tensors


def _why_unstorable(tensor: Tensor) -> str | None:
    if type(tensor) not in (Tensor, nn.Parameter, LazyWeight):
        return f"is a {type(tensor).__name__}, not a plain tensor"
    if tensor.dtype not in TYPE_NAMES or tensor.layout != torch.strided:
        return f"is {tensor.dtype} and {tensor.layout}, which safetensors cannot hold"
    return "is on the meta device, so it has no values" if tensor.is_meta else None


def _identity(tensor: Tensor) -> Hashable:
    if isinstance(tensor, LazyWeight):
        return id(tensor)
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return (tensor.device, address_of(tensor), view) if tensor.numel() else id(tensor)


def misfit(
    attributes: dict[str, Attribute], entries: Mapping[str, Entry], tensors: Mapping[str, Tensor]
) -> str | None:
    """Why a model with these attributes cannot take these tensors."""
    for name, entry in entries.items():
        if name not in attributes:
            if entry.role == "derived":  # Libraries add and drop these from version to version.
                continue
            return f"the model has no {name}"
        module, local, role, old = attributes[name]
        can_pack = role in ("packed", "parameter") and old is not None
        if not (can_pack if entry.layout else role != "packed"):
            return f"{name} is a {entry.role} in the checkpoint, and a {role} in the model"
        if old is None or role == "derived" or nn.parameter.is_lazy(old):
            continue
        own, stored = tuple(getattr(module, local).shape), tensors[name]
        packed = entry.layout and PackedWeight(entry.layout, stored, entry.transposed)
        if not (packed.fits(own) if packed else own == stored.shape):
            shape = tuple((packed or stored).shape)
            return f"{name} is {shape} in the checkpoint, and {own} in the model"
    for name, (_, _, role, old) in attributes.items():
        if old is not None and (role != "derived" or old.is_meta) and name not in entries:
            return f"the checkpoint has no {name}"
    return None


def assign(model: nn.Module, entries: Mapping[str, Entry], tensors: Mapping[str, Tensor]) -> None:
    """Puts tensors that fit into the model, without copying them."""
    attributes, modules = attributes_of(model), dict(model.named_modules(remove_duplicate=False))
    packed, parameters = {}, dict[Entry, Tensor]()
    for name, entry in entries.items():
        tensor = tensors[name]
        if name not in attributes:
            prefix, _, local = name.rpartition(".")
            # The saved model may have been given a tensor where its constructor puts a number.
            held = vars(modules[prefix]) if prefix in modules else {}
            if local in held and (held[local] is None or type(held[local]) in (int, float)):
                held[local] = tensor
        elif entry.layout:
            packed[name] = PackedWeight(entry.layout, tensor, entry.transposed)
        else:
            module, local, role, old = attributes[name]
            if role == "parameter":
                can_learn = tensor.is_floating_point() or tensor.is_complex()
                tensor = nn.Parameter(tensor, can_learn and (old is None or old.requires_grad))
                tensor = parameters.setdefault(entry, tensor)  # One for all its tied names.
            setattr(module, local, tensor)  # Modules such as nn.LSTM watch this.
    install_all(model, packed)
    for name in packed:
        setattr(attributes[name].module, f"{attributes[name].local}_dtype", entries[name].dtype)
