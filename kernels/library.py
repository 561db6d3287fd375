"""Registers the `torch.ops.fxlathe` operators, each with a definition in plain aten."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

Op = Callable[..., Any]

DEFINITIONS: dict[Op, Op] = {}
"""Each operator's aten definition: the tests' reference, and the route on other devices."""

_library = torch.library.Library("fxlathe", "FRAGMENT")


def _refusing_lost_values(name: str, fake: Op) -> Op:
    """One meta argument sends a call to `fake`, whose result elsewhere would be stray memory."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        result = fake(*args, **kwargs)
        if not result.is_meta and any(isinstance(x, torch.Tensor) and x.is_meta for x in args):
            raise ValueError(
                f"{name} was given tensors on {result.device} and on the meta device, which has no "
                "values. Load the weights, or put all tensors on one device."
            )
        return result

    return checked


def _warning_of_tangents(name: str, cpu: Op) -> Op:
    """torch has no way to register a forward derivative, and takes a missing one for zero."""

    def checked(*args: Any) -> Any:
        if torch.autograd.forward_ad._current_level >= 0:
            warnings.warn(
                f"fxlathe's {name} has no forward-mode derivative, so its result's tangent is "
                "zero. Use backward() or torch.autograd.grad.",
                stacklevel=1,
            )
        return cpu(*args)

    return checked


def define(
    schema: str,
    *,
    aten: Op,
    cpu: Op,
    fake: Op,
    backward: Op | None = None,
    setup_context: Op | None = None,
) -> Op:
    """Defines `fxlathe::<schema>` and returns its default overload."""
    name = _library.define(schema)
    op: Op = getattr(torch.ops.fxlathe, name).default
    _library.impl(name, aten, "CompositeExplicitAutograd")
    _library.impl(name, cpu if backward is None else _warning_of_tangents(name, cpu), "CPU")
    torch.library.register_fake(f"fxlathe::{name}", _refusing_lost_values(name, fake), lib=_library)
    if backward is not None:
        torch.library.register_autograd(
            f"fxlathe::{name}", backward, setup_context=setup_context, lib=_library
        )
    DEFINITIONS[op] = aten
    return op
