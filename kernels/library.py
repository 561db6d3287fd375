"""Registers the `torch.ops.fxlathe` operators, each with a definition in plain aten."""

from collections.abc import Callable
from typing import Any

import torch

Op = Callable[..., Any]

DEFINITIONS: dict[Op, Op] = {}
"""Each operator's aten definition: the tests' reference, and the route on other devices."""

_library = torch.library.Library("fxlathe", "FRAGMENT")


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
    torch.library.register_fake(f"fxlathe::{name}", fake, lib=_library)
    if backward is not None:
        torch.library.register_autograd(
            f"fxlathe::{name}", backward, setup_context=setup_context, lib=_library
        )
    DEFINITIONS[op] = aten
    return op
