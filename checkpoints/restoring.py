"""Puts a checkpoint's tensors into a model, without copying them."""

import warnings
from collections.abc import Mapping

from torch import Tensor, nn

from fxlathe.checkpoints.holders import Place, places_of, with_extra_state
from fxlathe.checkpoints.manifest import Entry
from fxlathe.checkpoints.outline import Outline, apply_settings, differences, other_code, outline_of
from fxlathe.checkpoints.reading import Checkpoint
from fxlathe.compression.modules import install_all
from fxlathe.compression.packed import PackedWeight

_EMPTY = ("None", "()", "[]", "{}")


def restore(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Changes nothing unless the model and the checkpoint fit each other."""
    places, saved = places_of(model), checkpoint.manifest
    is_whole = not saved.model.get("library") and "outline" in saved.model
    problem = misfit(places, checkpoint.entries, checkpoint.tensors)
    if not problem and is_whole and (code := other_code(saved.outline, model, paths=False)):
        problem = f"in the checkpoint, {' '.join(code.split())}"
    if problem:
        raise ValueError(
            f"{checkpoint.folder} does not fit this {type(model).__name__}: {problem}. Pass model= "
            f"the architecture that was saved, a {saved.model['class']}."
        )
    packed: dict[str, PackedWeight] = {}
    for entry in saved.tensors:
        tensor = checkpoint.tensors[entry.names[0]]
        found = {name: places[name] for name in entry.names if name in places}
        if entry.layout is None:
            _put(tensor, list(found.values()))
            for name in set(entry.names) - found.keys():
                _put_attribute(tensor, model, name)
        else:
            packed |= dict.fromkeys(found, PackedWeight(entry.layout, tensor, entry.transposed))
    install_all(model, packed)
    for name in packed:
        setattr(places[name].module, f"{places[name].local}_dtype", checkpoint.entries[name].dtype)
    for name, module in with_extra_state(model).items():
        if name in saved.extra_state:
            module.set_extra_state(saved.extra_state[name])
    changed = differences(saved.outline, model) if saved.outline else {}
    apply_settings(_to_overrule(changed, model, checkpoint) if is_whole else changed, model)


def _to_overrule(changed: Outline, model: nn.Module, checkpoint: Checkpoint) -> Outline:
    """Leaves out each module that lacks a cache of the saved one's: a setting may be its length."""
    own, saved = outline_of(model), checkpoint.manifest.outline
    lacking = {name for name, text in own.items() if text in _EMPTY and name not in saved}
    lacking |= checkpoint.entries.keys() - places_of(model).keys()
    owners = {name.rpartition(".")[0] for name in lacking}
    taken = {name: text for name, text in changed.items() if name.rpartition(".")[0] not in owners}
    for verb, names in (("takes", taken.keys()), ("does not take", changed.keys() - taken.keys())):
        if found := sorted(names & own.keys()):
            warnings.warn(
                f"the model {verb} {len(found)} of its settings from {checkpoint.folder}, such as "
                f"{found[0]} = {changed[found[0]]}. For another value, set it after loading.",
                stacklevel=5,
            )
    return taken


def _put_attribute(tensor: Tensor, model: nn.Module, name: str) -> None:
    """A tensor that the saved model had been given where its constructor puts None or a number."""
    prefix, _, local = name.rpartition(".")
    held = vars(dict(model.named_modules(remove_duplicate=False)).get(prefix, nn.Module()))
    if local in held and (held[local] is None or type(held[local]) in (int, float)):
        held[local] = tensor


def _put(tensor: Tensor, places: list[Place]) -> None:
    parameter = None
    for module, local, role, old in places:
        if role == "parameter":
            if parameter is None:
                can_learn = tensor.is_floating_point() or tensor.is_complex()
                parameter = nn.Parameter(tensor, can_learn and (old is None or old.requires_grad))
            # Through setattr, which modules such as nn.LSTM watch.
            setattr(module, local, parameter)
        else:
            setattr(module, local, tensor)


def misfit(
    places: dict[str, Place], entries: Mapping[str, Entry], tensors: Mapping[str, Tensor]
) -> str | None:
    """Why a model with these places cannot take these tensors, given under all their names."""
    for name, entry in entries.items():
        if name not in places:
            # Libraries add and drop such tensors from one version to the next.
            if entry.role == "derived":
                continue
            return f"the model has no {name}"
        module, local, role, old = places[name]
        if (role == "packed" and entry.role != "packed") or (
            entry.role == "packed" and (role not in ("packed", "parameter") or old is None)
        ):
            return f"{name} is a {entry.role} in the checkpoint, and a {role} in the model"
        if old is None or role == "derived" or nn.parameter.is_lazy(old):
            continue
        own, stored = tuple(getattr(module, local).shape), tensors[name]
        packed = entry.layout and PackedWeight(entry.layout, stored, entry.transposed)
        if not (packed.fits(own) if packed else own == stored.shape):
            shape = tuple((packed or stored).shape)
            return f"{name} is {shape} in the checkpoint, and {own} in the model"
    for name, (_, _, role, old) in places.items():
        needed = old is not None and (role != "derived" or old.is_meta)
        if needed and name not in entries:
            return f"the checkpoint has no {name}"
    return None
