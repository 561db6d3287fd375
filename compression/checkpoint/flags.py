"""The True and False attributes of a transformers model, which its state dict leaves out.

A model that changes its own weights on its first call, as RWKV does, notes it in one. Without the
note, the loaded model would change them again.
"""

from collections.abc import Iterator

from torch import nn

_MODES = ("training", "gradient_checkpointing")


def _places(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for prefix, module in model.named_modules():
        for local, value in vars(module).items() if hasattr(module, "save_pretrained") else ():
            if isinstance(value, bool) and local not in _MODES and not local.startswith("_"):
                yield f"{prefix}.{local}".lstrip("."), module, local


def flags_of(model: nn.Module) -> dict[str, bool]:
    return {name: getattr(module, local) for name, module, local in _places(model)}


def set_flags(model: nn.Module, flags: object) -> None:
    """Sets those of `flags` that the model has."""
    for name, module, local in list(_places(model)):
        if isinstance(flags, dict) and isinstance(flags.get(name), bool):
            setattr(module, local, flags[name])
