"""Registers the `torch.ops.fxlathe` operators, each with a definition in plain aten."""

from collections.abc import Callable
from typing import Any

import torch

from fxlathe.kernels import torch_private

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


def _with_derivatives(reverse: Op, aten: Op) -> Op:
    """A registered op has only a plain backward pass: torch takes its tangent for zero."""

    def kernel(keys: Any, *args: Any) -> Any:
        if torch_private.in_forward_mode() or torch_private.in_func_transform():
            return aten(*args)
        return reverse(keys, *args)

    return kernel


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
    _library.impl(name, cpu, "CPU")
    torch.library.register_fake(f"fxlathe::{name}", _refusing_lost_values(name, fake), lib=_library)
    if backward is not None:
        reverse = torch_private.autograd_kernel(op, backward, setup_context)
        _library.impl(name, _with_derivatives(reverse, aten), "Autograd", with_keyset=True)
    DEFINITIONS[op] = aten
    return op
