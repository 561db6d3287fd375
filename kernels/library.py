"""Registers the `torch.ops.fxlathe` operators, each with a definition in plain aten."""

from collections.abc import Callable
from typing import Any, cast

import torch

from fxlathe.kernels import torch_private

Op = Callable[..., Any]

DEFINITIONS: dict[Op, Op] = {}
"""Each operator's aten definition: the tests' reference, and the route on other devices."""

_library = torch.library.Library("fxlathe", "FRAGMENT")


def define(
    schema: str, *, aten: Op, fake: Op, cpu: Op | None = None, backward: tuple[Op, Op] | None = None
) -> Op:
    """Defines `fxlathe::<schema>`. `backward` is autograd's `setup_context` and `backward`."""
    name = _library.define(schema)
    op = getattr(torch.ops.fxlathe, name).default

    def checked_fake(*args: Any, **kwargs: Any) -> Any:
        """One meta argument sends a call here, and a result elsewhere would be stray memory."""
        result = fake(*args, **kwargs)
        if (
            result is not None
            and not result.is_meta
            and any(isinstance(x, torch.Tensor) and x.is_meta for x in args)
        ):
            raise ValueError(
                f"{name} was given tensors on {result.device} and on the meta device, which has no "
                "values. Load the weights, or put all tensors on one device."
            )
        return result

    def differentiable(keys: Any, *args: Any) -> Any:
        """A registered op has only a plain backward pass: torch takes its tangent for zero."""
        if torch_private.in_forward_mode() or torch_private.in_func_transform():
            return aten(*args)
        return with_backward(keys, *args)

    _library.impl(name, aten, "CompositeExplicitAutograd")
    _library.impl(name, cpu or aten, "CPU")
    torch.library.register_fake(op, checked_fake, lib=_library)
    if backward is not None:
        with_backward = torch_private.autograd_kernel(op, *backward)
        _library.impl(name, differentiable, "Autograd", with_keyset=True)
    DEFINITIONS[op] = aten
    return cast(Op, op)
