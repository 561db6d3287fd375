"""Swaps a Python loop over experts for a grouped matmul, where transformers has both."""

import copy
from typing import Any

import torch
from torch import nn

_IMPLEMENTATION = "_experts_implementation_internal"


def drop_loops(model: nn.Module) -> None:
    for module in model.modules():
        if (config := grouped_config(module)) is not None:
            vars(module)["config"] = config


def grouped_config(module: nn.Module) -> Any:
    """For a module that loops, a config of its own with which it computes the same without."""
    own = vars(module)
    # `use_experts_implementation` sets these, and makes the forward ask the config.
    if not own.keys() >= {"config", "has_gate", "is_transposed"}:
        return None
    # On a GPU, "auto" picks by the number of tokens, so a trace would differ from its model.
    on_gpu = not all(x.is_cpu for x in (*module.parameters(), *module.buffers()))
    if getattr(own["config"], _IMPLEMENTATION, "") not in (
        None,
        "eager",
        "auto" if on_gpu else None,
    ):
        return None
    other, config = copy.copy(module), copy.copy(own["config"])
    setattr(config, _IMPLEMENTATION, "grouped_mm")
    vars(other)["config"] = config
    try:
        return config if _compute_alike(module, other) else None
    except (AttributeError, RuntimeError, TypeError, IndexError):
        return None


@torch.no_grad()
def _compute_alike(module: Any, other: Any) -> bool:
    """The grouped code knows a class only by its settings, which its own loop need not follow."""
    down = module.down_proj
    width, last = down.shape[2 if module.is_transposed else 1], len(down) - 1
    x = (4 * torch.randn(2, width, generator=torch.Generator())).to(down.device, down.dtype)
    picks = torch.tensor([[0, last], [last, 0]], device=x.device)
    weights = x.new_tensor([[0.75, 0.25], [0.375, 0.5]])
    expected, actual = (each.forward(x, picks, weights).float() for each in (module, other))
    limit = max(4 * torch.finfo(x.dtype).eps, 1e-4)
    return bool((actual - expected).norm() <= limit * expected.norm())
