"""Registers the `torch.ops.fxlathe` operators, each with a definition in plain aten."""

from collections.abc import Callable
from typing import Any, cast

import torch

from fxlathe.kernels import torch_private
from fxlathe.kernels.gpu import has_kernels

Op = Callable[..., Any]

DEFINITIONS: dict[Op, Op] = {}
"""Each operator's aten definition: the tests' reference, and the route on other devices."""

ON_GPU: set[Op] = set()
"""The operators that have a Triton kernel."""

_library = torch.library.Library("fxlathe", "FRAGMENT")


def define(
    schema: str,
    *,
    aten: Op,
    fake: Op,
    cpu: Op | None = None,
    gpu: Op | None = None,
    backward: tuple[Op, Op] | None = None,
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

    def on_other_devices(*args: Any, **kwargs: Any) -> Any:
        """A kernel takes bare addresses, so torch would not notice one of another device."""
        leaves = torch_private.tree_leaves((args, kwargs))
        device, *others = {x.device for x in leaves if isinstance(x, torch.Tensor)}
        if gpu is not None and others:
            places = " and ".join(sorted(map(str, (device, *others))))
            raise ValueError(f"{name} was given tensors on {places}. Put them on one device.")
        return (gpu if gpu is not None and has_kernels(device) else aten)(*args, **kwargs)

    _library.impl(name, on_other_devices, "CompositeExplicitAutograd")
    _library.impl(name, cpu or aten, "CPU")
    torch.library.register_fake(op, checked_fake, lib=_library)
    if backward is not None:
        with_backward = torch_private.autograd_kernel(op, *backward)
        _library.impl(name, differentiable, "Autograd", with_keyset=True)
    DEFINITIONS[op] = aten
    ON_GPU.update([] if gpu is None else [op])
    return cast(Op, op)
